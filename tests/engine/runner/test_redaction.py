"""Secrets are removed, and what only looks like one is not."""

import shlex

import pytest

from engine.records.loop import Logged
from engine.records.run import Output, RunEnded
from engine.runner.redaction import MARK, OutputRedactor, Redactor
from tests.support.runs import finding

RANDOM = "a1B2c3D4" * 5
HF = "hf" + "_" + RANDOM


@pytest.mark.parametrize(
    "typed",
    [
        *("--hf-token @", "--token @", "--api_key=@", "--db-password @", "--clientSecret @"),
        *("wandb.api_key=@", "+hub_token=@", "--neptune-api-token @", "--some-token @"),
        *("--db postgres://me:@@host/db", """--config '{"password": "@"}'"""),
    ],
)
def test_an_argument_is_redacted_by_its_name(typed):
    real, shown = (shlex.split(typed.replace("@", value, 1)) for value in ("pw", MARK))
    assert Redactor().arguments(real) == shown


@pytest.mark.parametrize(
    "typed",
    [
        "--max-tokens 512 --tokenizer gpt2 --tokens-per-batch 4096 --token-file ~/.token",
        "--pad-token pad --eos_token=</s> --mask-token [MASK] --image-token 32000 --token 5",
        "--key loss --metric-key eval_top1 --sort-key=layer1.0.conv1.weight --keyword secret",
        "--use_auth_token --lr 1 --use-auth-token True --hf-token --lr 1 --no-password data.txt",
        "--placeholder_token cat --initializer_token toy --monkey 7 --passes 3 --author me",
        "--revision 0123456789abcdef0123456789abcdef01234567 --run task-0123456789abcdefghijkl",
        "--data s3://bucket/a@b --repo ssh://git@host:22/x --url http://host:8080/a?user=me@x",
    ],
)
def test_other_arguments_stay(typed):
    assert Redactor().arguments(shlex.split(typed)) == shlex.split(typed)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("login(@)", HF),
        ("x = '@'", "gh" + "p_" + RANDOM),
        ("x = '@'", "sk" + "-proj-" + RANDOM),
        ("id @.", "AK" + "IA" + "ABCD1234" * 2),
        ("@ ", "ey" + "J" + RANDOM + ".ey" + "J" + RANDOM + ".sig"),
        ("wandb.login(key='@')", RANDOM),
        ('KEY = "@"', RANDOM),
        ('os.environ["WANDB_API_KEY"] = "@"', "abc"),
        ('os.environ.setdefault("HF_TOKEN", "@")', RANDOM),
        ('api_key: str | None = "@"', "abc"),
        ('parser.add_argument("--password", type=str, default="@")', "open sesame"),
        ("Namespace(lr=0.1, hub_token='@', seed=1)", "abc"),
        ("api_key: @\n", "abc123"),
        ("+ python train.py --hf-token @ --lr 1", "abc123"),
        ("https://me:@@example.invalid/repo", "p%40ss"),
        ("https://@@example.invalid/repo", RANDOM),
        ("https://example.invalid/x?a=1&X-Amz-Signature=@&b=2", RANDOM),
        ('{"Authorization": "Bearer @"}', None),
    ],
)
def test_text_is_redacted(text, secret):
    shown = Redactor().text(text.replace("@", secret or RANDOM, 1))
    assert shown == text.replace("@" if secret else "Bearer @", MARK, 1)


def test_a_private_key_goes_and_the_lines_after_it_keep_their_numbers():
    begin, end = (f"-----{word} PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
    lines = Redactor().text(f"{begin}\n{RANDOM}\n{RANDOM}\n{end}\nx = 1").split("\n")
    assert lines == [begin + MARK, "", "", end, "x = 1"]


@pytest.mark.parametrize(
    "text",
    [
        'token = "hello"; pad_token = "<pad>"; key = "encoder.layer1.weight"; tokens = "abc123"',
        'login(token=os.environ["HF_TOKEN"], password=args.password, api_key=get_key2())',
        'if password == "": fields = ["password", "username"]; api_key = f"{prefix}"',
        "next token: 50256  loss/token: 0.25  tokens/s: 1200  forward pass: 12ms  key=value",
        'url = f"https://{user}:{password}@example.invalid"; hf_hub_download(hf_model_name)',
        "Missing key(s) in state_dict: 'fc.weight'. KeyError: 'password'; sorted(x, key=len)",
    ],
)
def test_other_text_stays(text):
    assert Redactor().text(text) == text


def test_a_secret_that_was_named_once_is_removed_from_every_record():
    environment = {"MY_API_KEY": "from-env", "TOKENIZERS_PARALLELISM": "disabled"}
    redactor = Redactor.for_run(["train.py", "--password", "failed"], environment)
    shown = redactor.record(finding(message="from-env", evidence=["a failed, disabled"]))
    assert (shown.message, shown.evidence) == (MARK, [f"a {MARK}, disabled"])
    assert redactor.record(RunEnded(status="failed", exit_code=1)).status == "failed"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_secret_goes_however_the_output_is_split(size):
    text, output = f"a {HF} b\nc {HF}", OutputRedactor(Redactor())
    chunks = (Output(text=text[at : at + size]) for at in range(0, len(text), size))
    ready = [item for chunk in chunks for item in output.feed(chunk)]
    ready += output.release(only_idle=False)
    assert "".join(item.text for item in ready) == f"a {MARK} b\nc {MARK}"


def test_a_value_goes_even_if_its_name_was_passed_on_earlier():
    output = OutputRedactor(Redactor())
    ready = [*output.feed(Output(text="api_key: ")), *output.release(only_idle=False)]
    ready += output.feed(Output(text="abc123\n"))
    assert [item.text for item in ready] == ["api_key: ", f"{MARK}\n"]


def test_a_secret_in_a_logged_name_goes():
    shown = Redactor().record(Logged(step=0, values={f"loss/{HF}": 1.0, "lr": 0.1}))
    assert shown.values == {f"loss/{MARK}": 1.0, "lr": 0.1}
