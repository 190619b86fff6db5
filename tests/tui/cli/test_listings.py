import pytest
from click.testing import CliRunner

from engine.rules import RULES
from tests.support.processes import ROOT
from tui.cli import COMMANDS, cli
from tui.cli.rules import page
from tui.cli.run import command


def output(*args):
    result = CliRunner().invoke(cli, args)
    assert result.exit_code == 0, result.output
    return result.output


def test_every_rule_is_listed_and_explained_with_the_text_of_its_page():
    listing = output("rules").split()
    assert RULES
    for rule in RULES:
        explained = output("rules", rule.name)
        assert rule.name in listing and explained in page()
        assert rule.explanation.strip().splitlines()[0] in explained


def test_rules_are_listed_under_their_symptoms():
    groups = {group.split(":")[0]: group.split() for group in output("rules").split("\n\n")}
    assert "bad-load" in groups["It got worse after a load or a resume"]
    assert "bad-load" not in groups["My loss does not fall"]


def test_the_rules_page_is_up_to_date():
    assert (ROOT / "docs" / "rules.md").read_text() == page(), "python -m tui.cli.rules prints it"


def test_every_scenario_is_listed_with_a_summary():
    rows = {line.split()[0]: line.split()[1:] for line in output("scenarios").splitlines() if line}
    assert rows["nonfinite"] and all(rows[path.stem] for path in ROOT.glob("scenarios/[!_]*.py"))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    assert name in output("--help") and "Usage:" in output(name, "--help")


def test_the_manual_has_every_option_of_run():
    manual = (ROOT / "docs" / "running.md").read_text()
    options = [name for param in command.params for name in param.opts if name.startswith("-")]
    assert [name for name in options if f"| `{name}" not in manual] == []
