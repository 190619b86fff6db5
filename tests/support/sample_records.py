"""A setup and a spike, for the tests of the views."""

from engine.records.setup import BatchTensor, ModuleWeights, Setup
from engine.records.spikes import Spike

SETUP = Setup(
    step=0,
    model="model",
    trainable=8_000,
    frozen=2_000_000,
    modules=[
        ModuleWeights(
            name="base.layers.0-3.{q,v}.lora", weights=8_000, trainable=True, dtype="float32"
        ),
        ModuleWeights(name="base.embed", weights=1_500_000, trainable=False, dtype="bfloat16"),
        ModuleWeights(
            name="base.layers.0-3.mlp", weights=500_000, trainable=False, dtype="bfloat16"
        ),
    ],
    batch=[
        BatchTensor(name="ids", shape=[8, 24], dtype="int64", low=0, high=150_000),
        BatchTensor(name="weight", shape=[2], dtype="float32"),
    ],
    ignored_label_share=0.38,
)
SPIKE = Spike(
    step=12,
    of="loss",
    value=6.91,
    usual=2.1,
    rows=[30, 4],
    samples=[4811, 90212],
    layer="blocks.2.attn",
    batch_size=32,
    share=0.71,
)
