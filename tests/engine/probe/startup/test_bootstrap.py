"""What only a real process can show."""

PLAIN_API = """
import engine, torch
model = torch.nn.Linear(2, 2).to(engine.device())
engine.watch(model, name="m"), engine.log(a=1), engine.pause("here")
engine.compare("same", model, model)
print("fine")
"""
DRAWS = """
import random, numpy, torch, torch.multiprocessing as mp
def draw(name):
    with open(f"draw-{name}", "w") as file:
        print(random.random() if name == "main" else "", torch.rand(1).item(), file=file)
if __name__ == "__main__":
    draw("main")
    print(numpy.random.rand())
    mp.spawn(draw, nprocs=2)
"""


def test_the_api_works_under_plain_python(work):
    assert work.python(work.write(PLAIN_API)).stdout == b"fine\n"


def test_the_users_sitecustomize_runs_and_torch_waits_for_the_script(work):
    work.write("import sys; sys.theirs = True", "site/sitecustomize.py")
    work.env["PYTHONPATH"] = str(work.folder / "site")
    script = work.write("import sys; print(sys.theirs, 'torch' in sys.modules, sys.path)")
    seen = work.tui("run", script).stdout
    assert seen.startswith(b"True False") and seen == work.python(script).stdout


def test_a_seed_repeats_a_run_and_no_two_processes_share_it(work):
    def draws():
        for earlier in work.folder.glob("draw-*"):
            earlier.unlink()
        stdout = work.tui("run", work.write(DRAWS), "--seed", "7").stdout
        return [stdout, *(work.read(f"draw-{name}").split()[-1] for name in ("main", 0, 1))]

    first = draws()
    assert draws() == first
    assert len(set(first)) == 4
