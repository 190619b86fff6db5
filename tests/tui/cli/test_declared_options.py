"""Whether a script has a `--seed` of its own."""

import pytest

from tui.cli.declared_options import declared_options

DECLARES = "parser.add_argument('-s', '--seed')"
OPTS = f"def parse():\n    {DECLARES}\ndef other(): pass\n"
CONFIG = "class Base:\n    seed: int = 0\nclass Args(Base):\n    lr: float = 1\n"


@pytest.fixture
def has_seed(work, monkeypatch):
    monkeypatch.chdir(work.folder)

    def look(script, target=("src/train.py",), **modules):
        work.write(script, "src/train.py")
        for name, text in modules.items():
            work.write(text, f"src/{name.replace('_in_', '/')}.py")
        return "--seed" in declared_options(target)

    return look


@pytest.mark.parametrize(
    "script",
    [
        DECLARES,
        "@click.command()\n@click.option('--seed', default=0)\ndef main(seed): pass",
        "from absl import flags\nflags.DEFINE_integer('seed', 0, '')",
        f"import tyro\n{CONFIG}tyro.cli(Args)",
        "from fire import Fire\ndef main(lr, seed=0): pass\nFire(main)",
        "@app.command()\ndef main(seed: int = 0): pass",
        f"{CONFIG}@draccus.wrap()\ndef main(config: Args): pass",
        "from transformers import *\nHfArgumentParser((Mine, TrainingArguments))",
        "from opts import parse\nparse()",
        "import opts as o\no.parse()",
        "from opts import *\nparse()",
        "from pkg import parse\nparse()",
        "from flat import args\nprint(args)",
    ],
)
def test_it_has(has_seed, script):
    package = {"pkg_in___init__": "from .cli import parse", "pkg_in_cli": OPTS}
    assert has_seed(script, opts=OPTS, flat=DECLARES, **package)


@pytest.mark.parametrize(
    "script",
    [
        f"# {DECLARES}\n'''{DECLARES}'''\nseed = 3",
        "parser.add_argument('--seeds', help='unlike --seed')",
        "subprocess.run(['python', 'other.py', '--seed', '1'])",
        f"{CONFIG}def main(seed=0): pass\nmain(Args())",
        "@click.command()\n@click.argument('seed')\ndef main(seed): pass",
        "from opts import other\nother()",
        "import tool\ndef main(): tool.helper()\nmain()",
        "from loop import x\nx()",
        "def f(:",
        pytest.param(f"print(0x{'f' * 5000})", id="a number that is too long to print"),
    ],
)
def test_it_has_not(has_seed, script):
    tool = f"def helper(): pass\ndef main():\n    {DECLARES}\nif __name__ == '__main__': main()"
    assert not has_seed(script, opts=OPTS, tool=tool, loop="from loop import x")


def test_a_module_is_found_without_importing_it(has_seed):
    assert has_seed("from .opts import parse\nparse()", ("-m", "src.train"), opts=OPTS)
    assert not has_seed(DECLARES, ("-m", "no.such.module"))
