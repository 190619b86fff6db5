"""Loops that use what only a GPU has. `python loops.py NAME` runs one, and hashes its weights."""

import contextlib
import hashlib
import os
import sys
import tempfile

import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

STEPS, TOKENS = 24, 64
HEALTHY = {}


def healthy(loop):
    HEALTHY[loop.__name__] = loop
    return loop


class Attending(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.is_causal = is_causal
        self.embed, self.norm = nn.Embedding(TOKENS, 128), nn.LayerNorm(128)
        self.qkv, self.head = nn.Linear(128, 3 * 128, bias=False), nn.Linear(128, TOKENS)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, 32), nn.Linear(32, TOKENS)
        self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def next_token_loss(model):
    ids = torch.randint(1, 4, (8, 33), device="cuda").cumsum(1) + torch.randint(TOKENS, ())
    ids %= TOKENS
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4)).cuda()


def class_loss(model, x=None):
    x = torch.randn(32, 16, device="cuda") if x is None else x
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def train(model, loss_of=class_loss, optimizer=None, dtype=None, steps=STEPS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    scaler = torch.amp.GradScaler("cuda", 2.0**20, enabled=dtype == torch.float16)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
    return model


def attend(backend, is_causal=True):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return train(Attending(is_causal).cuda(), next_token_loss, dtype=torch.bfloat16)


@contextlib.contextmanager
def one_rank():
    torch.cuda.set_device(0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@contextlib.contextmanager
def on_a_side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@healthy
def float16_with_a_scaler():
    return train(Attending().cuda(), next_token_loss, dtype=torch.float16)


@healthy
def float16_with_a_fused_optimizer():
    model = Attending().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    return train(model, next_token_loss, optimizer, torch.float16)


@healthy
def bfloat16_weights():
    model = Attending().to("cuda", torch.bfloat16)
    return train(model, next_token_loss, torch.optim.AdamW(model.parameters(), 1e-2, fused=True))


@healthy
def each_kind_of_optimizer_kernel():
    models, optim = nn.ModuleList(), torch.optim
    for dtype in (torch.float32, torch.bfloat16):
        for kind, options in [
            (optim.Adam, {"fused": True, "amsgrad": True, "weight_decay": 0.1}),
            (optim.Adam, {"capturable": True}),
            (optim.AdamW, {"fused": True, "lr": torch.tensor(1e-2, device="cuda")}),
            (optim.SGD, {"fused": True, "momentum": 0.9, "nesterov": True, "lr": 0.3}),
            (optim.RMSprop, {"capturable": True, "centered": True}),
            (optim.NAdam, {"capturable": True}),
            (optim.RAdam, {"capturable": True, "lr": 0.1}),
            (optim.Adagrad, {"lr": 0.1}),
        ]:
            models.append(model := mlp().to(dtype))
            optimizer = kind(model.parameters(), **{"lr": 1e-2, **options})
            train(model, optimizer=optimizer, dtype=torch.bfloat16, steps=8)
    return models


@healthy
def convolutions_in_tf32():
    torch.set_float32_matmul_precision("high")
    layers = [m for n in (3, 32) for m in (nn.Conv2d(n, 32, 3), nn.BatchNorm2d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 3))

    def loss_of(model):
        x = torch.randn(64, 3, 8, 8, device="cuda").to(memory_format=torch.channels_last)
        return F.cross_entropy(model(x), x.mean((2, 3)).argmax(1))

    model.to("cuda", memory_format=torch.channels_last)
    return train(model, loss_of, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))


@healthy
def cudnn_lstm():
    return train(Recurrent().cuda(), next_token_loss)


@healthy
def sparse_gradients():
    model = nn.Embedding(100_000, TOKENS, sparse=True, device="cuda")
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        next_token_loss(model).backward()
        optimizer.step()
    return model


@healthy
def a_whole_step_in_a_cuda_graph():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, capturable=True)
    with on_a_side_stream():
        train(model, optimizer=optimizer, steps=3)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        class_loss(model).backward()
        optimizer.step()
    for _ in range(STEPS):
        graph.replay()
    return train(model, optimizer=optimizer, steps=3)


@healthy
def only_the_passes_in_a_cuda_graph():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with on_a_side_stream():
        train(model, optimizer=optimizer, steps=3)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        class_loss(model).backward()
    for _ in range(STEPS):
        graph.replay()
        optimizer.step()
    return model


@healthy
def graphed_callables():
    return train(torch.cuda.make_graphed_callables(mlp(), (torch.randn(32, 16, device="cuda"),)))


@healthy
def inference_in_a_cuda_graph():
    model, x = train(mlp()).eval(), torch.randn(32, 16, device="cuda")
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = class_loss(model, x)
    graph.replay()
    print(loss.item())
    return train(model.train())


@healthy
def compiled():
    return train(torch.compile(mlp()), dtype=torch.bfloat16)


@healthy
def compiled_into_cuda_graphs():
    return train(torch.compile(mlp(), mode="reduce-overhead"))


@healthy
def training_on_a_side_stream():
    model = mlp()
    with on_a_side_stream():
        return train(model)


@healthy
def batches_fetched_on_a_side_stream():
    data = TensorDataset(torch.randn(32 * 8, 16))
    loader = DataLoader(data, 32, shuffle=True, num_workers=2, pin_memory=True)

    def batches():
        while True:  # each epoch forks its workers anew, from a process that uses CUDA
            for (x,) in loader:
                with on_a_side_stream():
                    x = x.to("cuda", non_blocking=True)
                x.record_stream(torch.cuda.current_stream())
                yield x

    fetched = batches()
    return train(mlp(), lambda model: class_loss(model, next(fetched)))


@healthy
def activations_offloaded():
    def loss_of(model):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return class_loss(model)

    return train(mlp(), loss_of)


@healthy
def checkpoints():
    def loss_of(model):
        def forward(x):
            hidden = checkpoint(model[1:3], model[0](x), use_reentrant=False)
            return checkpoint(model[3], hidden, use_reentrant=True)

        return class_loss(forward)

    return train(mlp(), loss_of, dtype=torch.float16)


@healthy
def a_head_on_the_cpu():
    model = mlp()
    model[3].cpu()
    return train(model, lambda model: class_loss(lambda x: model[3](model[:3](x).cpu()).cuda()))


@healthy
def moved_to_the_cpu_and_back():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(4):
        train(model.cuda(), optimizer=optimizer, steps=6).cpu()
        torch.cuda.empty_cache()
    return model


@healthy
def waits_are_forbidden():
    model = mlp()
    torch.cuda.set_sync_debug_mode("error")
    train(model, steps=150)
    with torch.no_grad():
        for _ in range(4):
            class_loss(model.eval())
    train(model.train())
    torch.cuda.set_sync_debug_mode("default")
    return model


@healthy
def profiled():
    model = train(mlp())  # the first steps hold some gradients, which autograd then copies
    with torch.profiler.profile(acc_events=True) as profile:
        train(model)
    print(sorted((op.key, op.count) for op in profile.key_averages() if "aten::" in op.key))
    return model


@healthy
def the_largest_batch_that_fits():
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    model, rows = mlp(), 1 << 22
    while True:
        try:
            x = torch.randn(rows, 16, device="cuda")
            train(model, lambda model, x=x: class_loss(model, x), steps=6)
        except torch.OutOfMemoryError:
            rows //= 2
        else:
            print(rows)
            return model


@healthy
def data_parallel():
    model = mlp()
    model[2].p = 0.0  # the replicas' threads would draw from one generator, in any order
    return train(nn.DataParallel(model, device_ids=[0, 0]))


@healthy
def ddp_over_nccl():
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        return train(model, dtype=torch.float16)


@healthy
def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    with one_rank():
        precision = MixedPrecision(param_dtype=torch.bfloat16)
        return train(
            FullyShardedDataParallel(mlp(), mixed_precision=precision, use_orig_params=True)
        )


@healthy
def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with one_rank():
        model = mlp()
        for part in (model[0], model[3], model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        return nn.ParameterList(weight.full_tensor() for weight in train(model).parameters())


@healthy
def trainer_in_float16():
    import transformers

    config = transformers.GPT2Config(vocab_size=TOKENS, n_embd=64, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    rows = (torch.randint(1, 4, (8 * STEPS, 32)).cumsum(1) % TOKENS).tolist()
    data = [{"input_ids": row, "labels": row} for row in rows]
    options = {"fp16": True, "num_train_epochs": 1, "learning_rate": 3e-3, "report_to": []}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.TrainingArguments(folder, **options)
        transformers.Trainer(model, arguments, train_dataset=data).train()
    return model


@healthy
def lightning_in_float16():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, x):
            self.log("loss", loss := class_loss(self.layers, x))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    model = Classifier()
    options = {"precision": "16-mixed", "max_epochs": 2, "enable_checkpointing": False}
    with contextlib.redirect_stdout(sys.stderr):
        lightning.Trainer(devices=1, **options).fit(model, DataLoader(torch.randn(384, 16), 32))
    return model


def one_flat_weight():
    model = nn.Linear(1 << 14, 1 << 14, bias=False, device="cuda")
    x = torch.randn(8, 1 << 14, device="cuda")
    train(model, lambda model: class_loss(model, x), torch.optim.SGD(model.parameters(), 1e-3))
    print(torch.cuda.max_memory_allocated())
    return nn.Identity()


def large_logits():
    model = nn.Linear(16, 1 << 16, device="cuda")
    train(model, lambda model: class_loss(model, torch.randn(4096, 16, device="cuda")))
    print(torch.cuda.max_memory_allocated())
    return nn.Identity()


def label_out_of_range():
    highest = iter([4] * 5 + [99])

    def loss_of(model):
        x = torch.randn(32, 16, device="cuda")
        return F.cross_entropy(model(x), torch.randint(next(highest), (32,), device="cuda"))

    return train(mlp(), loss_of, steps=6)


def outputs_pile_up():
    model, kept = mlp(), []

    def loss_of(model):
        kept.append(torch.zeros(1 << 18, device="cuda"))
        return class_loss(model)

    return train(model, loss_of, steps=1200)


def nan_behind_dropout():
    limits = iter([1e3] * 7 + [0.0] * STEPS)

    def loss_of(model):
        return class_loss(lambda x: (model(x) + next(limits)).sqrt())

    return train(mlp(), loss_of, dtype=torch.bfloat16)


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    name, *args = sys.argv[1:]
    if name == "attend":
        trained = attend(args[0], is_causal="--leak" not in args)
    else:
        trained = globals()[name]()
    weights = repr([weight.tolist() for weight in trained.parameters()])
    print(hashlib.sha256(weights.encode()).hexdigest())
