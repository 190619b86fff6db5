"""The wrappers around loads, constructors and clips change nothing for the script."""

from tests.support.watching import run_plain, run_script

SCRIPT = """
import gc, inspect, io, pickle, traceback, warnings, weakref
import torch
from torch import nn
from torch.optim import lr_scheduler

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2))
optimizer = torch.optim.Adam(model.parameters())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.optim.SGD([model[0].bias] * 2)
    scheduler = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.StepLR(optimizer, 2)], [])
    early = lr_scheduler.StepLR(optimizer, 2)
    early.step()
    nn.utils.clip_grad_norm_((p for p in ()), 1.0)
print([(w.filename, w.lineno, str(w.message)[:40]) for w in caught])

model(torch.ones(2)).sum().backward()
nn.utils.clip_grad_value_(model.parameters(), 0.25)
print([p.grad for p in model.parameters()])
optimizer.step()
print(scheduler.state_dict(), sorted(vars(early)), sorted(vars(optimizer)))
print(pickle.dumps([torch.load, nn.Module.load_state_dict, early.state_dict()]))
print(inspect.signature(torch.load), inspect.signature(lr_scheduler.LRScheduler))

torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO())
saved = torch.load(io.BytesIO(file.getvalue()))
print(model.load_state_dict(saved["model"]), model[0].load_state_dict(saved["model"], strict=False))
optimizer.load_state_dict(saved["optimizer"])
torch.utils.swap_tensors(saved["model"]["0.bias"], torch.ones(2))

for fail in (
    lambda: torch.load("/no/such/file"),
    lambda: model.load_state_dict({}),
    lambda: optimizer.load_state_dict({}),
    lambda: lr_scheduler.StepLR(model, 1),
    lambda: torch.optim.SGD([]),
):
    try:
        fail()
    except Exception:
        print(traceback.format_exc())

held = [saved["model"]["0.weight"].untyped_storage(), model, optimizer, scheduler, early]
references = [weakref.ref(item) for item in held]
del held, saved, model, optimizer, scheduler, early
gc.collect()
print([reference() for reference in references])
"""


def test_the_script_cannot_tell(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    plain = run_plain(path)
    assert "Detected call of `lr_scheduler.step()`" in plain and plain.endswith(f"{[None] * 5}\n")
    assert run_script(path).stdout == plain
