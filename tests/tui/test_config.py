import pytest

from engine.rules.judge import Ignore
from tui.cli.errors import Refusal
from tui.config import Config, load_config

TABLE = '[tool.tui]\nignore = ["update-lost:tête.*", "twin-mismatch"]\nfail-on = "warning"\n'
EXPECTED = Config((Ignore("update-lost", "tête.*"), Ignore("twin-mismatch")), "warning")


def load(folder, text, encoding="utf-8"):
    (folder / "pyproject.toml").write_bytes(text.encode(encoding))
    return load_config(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bom_and_crlf_change_nothing(tmp_path, encoding, newline):
    assert load(tmp_path, TABLE.replace("\n", newline), encoding) == EXPECTED


def test_the_nearest_file_with_the_table_counts(tmp_path):
    inner = tmp_path / "project" / "inner"
    inner.mkdir(parents=True)
    load(inner.parent, TABLE)
    assert load(inner, "[tool.ruff]") == load(inner, "broken, and not about us") == EXPECTED
    assert load_config(tmp_path, inner) == EXPECTED
    assert load(inner, "[tool.tui]") == Config()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('fail_on = "never"', "has no key 'fail_on'. Did you mean 'fail-on'?"),
        ('fail-on = "warnings"', "Did you mean 'warning'?"),
        ("fail-on = [1]", "Choose from: error, warning, never."),
        ('ignore = "update-lost"', "must be a list of strings"),
        ('ignore = ["update_lost"]', "Did you mean 'update-lost'?"),
        ('ignore = ["update-lost:"]', "no pattern after the colon"),
        ("ignore = [", "is not valid TOML"),
    ],
)
def test_a_slip_is_refused_with_its_file_and_a_suggestion(tmp_path, line, expected):
    with pytest.raises(Refusal) as refusal:
        load(tmp_path, f"[tool.tui]\n{line}")
    assert expected in refusal.value.message and str(tmp_path) in refusal.value.message


def test_a_table_under_the_distributions_name_is_pointed_out(tmp_path):
    assert "to [tool.tui]" in load(tmp_path, "[tool.torch-tui]").warning


def test_a_file_that_is_not_utf_8_is_said_to_be_unread(tmp_path):
    assert "UTF-8" in load(tmp_path, TABLE, "utf-16").warning
