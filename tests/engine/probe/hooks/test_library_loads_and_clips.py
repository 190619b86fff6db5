"""Transformers loads weights, and accelerate clips, without the calls of torch that we watch."""

SCRIPT = """
import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2ForSequenceClassification as Classifier, GPT2LMHeadModel

config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
weights = GPT2LMHeadModel(config).state_dict()
Classifier.from_pretrained(None, config=config, state_dict=weights)
weights = {f"_orig_mod.{key}": value for key, value in weights.items()}
Classifier.from_pretrained(None, config=config, state_dict=weights)  # bad-load

accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    accelerator.clip_grad_norm_(model.parameters(), 1.0)  # ineffective-clip
    accelerator.backward(model(torch.randn(4, 2)).square().mean())
    if step < 10:
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
"""


def test_only_the_marked_lines_are_found(tmp_path, forked):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    run, lines = forked.watched(path), SCRIPT.splitlines()
    assert (run.returncode, run.failures) == (0, []), run.stderr
    found = [(f.rule, lines[f.line - 1].partition("# ")[2]) for f in run.findings]
    assert found == [("bad-load",) * 2, ("ineffective-clip",) * 2]
    assert "without `_orig_mod.`" in run.findings[0].message and run.findings[1].step == 10
