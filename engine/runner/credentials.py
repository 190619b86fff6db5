"""Recognises secrets: by the name that they are given, by their shape, and inside URLs.

Every pattern begins with a literal and has no nested repeats, so a search is linear.
"""

import enum
import re
from collections.abc import Iterator

Span = tuple[int, int]


class Secrecy(enum.Enum):
    """What a name says about its value."""

    NONE = enum.auto()
    IF_RANDOM = enum.auto()  # as for `key`, which is more often a dictionary's
    ON_A_COMMAND_LINE = enum.auto()  # as for `token`, which in code is more often a word
    CERTAIN = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name counts by its last word, so `max_tokens`, `tokenizer` and `token_file` say nothing.
_CERTAIN = _words("password passwd passphrase secret apikey apitoken authtoken authorization")
_DOUBTFUL = _words("key token auth credential credentials signature sig pass pwd pat")
_OF_A_SERVICE = _words(
    "access account admin anthropic api app auth aws azure bearer bot client comet encryption gh"
    " github gitlab hf hub huggingface license mlflow neptune oauth openai private refresh"
    " secret security service session signing slack subscription telegram tracking wandb"
)
_OF_A_VOCABULARY = _words(
    "additional blank bos class cls context end eod eos eot first image initializer instance last"
    " mask max min new next pad padding per placeholder prefix prompt sep sos special start stop"
    " suffix unk"
)
_OF_A_SWITCH = _words("add ask no use with")
_NO_VALUE = _words("true false none null")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME_ENDINGS = {word for word in _CERTAIN | _DOUBTFUL if not word.endswith(("key", "token"))}
_NAME_ENDINGS |= {"key", "token"}
_NAME = re.compile(r"[\w.-]*\Z")
_MAX_NAME = 64
_ASSIGNED = re.compile(
    r"""(?:
        (?P<equals> \\?["']?\]? (?:[ ]?:[ ]?[\w\[\]| ]{1,24}(?==))? [ ]{0,40}(?::|=(?!=))[ ]{0,40}
                  | ["'],\s{0,40}(?:type=\w{1,9},\s{0,40})?default= )
      | (?P<comma> ["'],\s{0,40})
      | [ ]{1,4}
    )
    (?: [rb]?(?P<quote>["'])(?P<quoted>[^"'\n]{1,4096})(?P=quote)
      | (?P<bare>[^\s"'`,;&(){}\[\]<>]+)(?![^\s"'`,;&){}\]<>]) )  # whole, and no call""",
    re.VERBOSE,
)
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SHAPES = [
    re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}")
    for start, rest in (
        ("hf_", r"[A-Za-z0-9]{30,}"),  # Hugging Face
        ("api_org_", r"[A-Za-z0-9]{30,}"),
        ("gh", r"[pousr]_[A-Za-z0-9]{30,}"),  # GitHub
        ("github_pat_", r"\w{30,}"),
        ("glpat-", r"[\w.-]{20,}"),  # GitLab
        ("sk-", r"(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,})"),  # model APIs
        ("sk_live_", r"[A-Za-z0-9]{20,}"),  # Stripe
        ("gsk_", r"[A-Za-z0-9]{40,}"),  # Groq
        ("wandb_v1_", r"\w{30,}"),
        ("AKIA", r"[A-Z0-9]{16}\b"),  # AWS
        ("ASIA", r"[A-Z0-9]{16}\b"),
        ("AIza", r"[\w-]{35}"),  # Google
        (r"ya29\.", r"[\w.-]{30,}"),
        ("xox", r"[abeprs]-[\w-]{10,}"),  # Slack
        ("dapi", r"[0-9a-f]{32}"),  # Databricks
        ("pypi-", r"AgE[\w-]{50,}"),
        ("npm_", r"[A-Za-z0-9]{36}"),
        ("eyJ", r"[\w-]{8,512}\.eyJ[\w.-]{16,}"),  # a JSON web token
    )
]
# In these the secret is the first group.
_SETTINGS = [
    re.compile(pattern)
    for pattern in (
        r"""://[^\s/:@"']{0,256}:(?![{$%<])([^\s/"']{1,256})@""",
        r"://([\w-]{20,256})@",
        r"hooks\.slack\.com/\w{1,16}/([\w/]{20,})",
        r"/api/webhooks/([\w/-]{30,})",
        r"Bearer ((?=[A-Za-z._~+/-]{0,64}\d)[\w.~+/=-]{12,})",
        r"""uthorization["']?: ["']?(?:Basic|[Tt]oken) ([\w+/=-]{8,})""",
        r"PRIVATE KEY-----((?:\s|\\n){0,64}[A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s\\]*)",
        r"::add-mask::([^\r\n]+)",
        r"##\[add-mask\]([^\r\n]+)",
    )
]


def secrecy(name: str) -> Secrecy:
    """For an option, a variable or a key, in any spelling."""
    words = [word.lower() for word in _WORD.findall(name)]
    last, before = ["", "", *words][-1], ["", "", *words][-2]
    if last not in _CERTAIN | _DOUBTFUL or (last == "token" and before in _OF_A_VOCABULARY):
        return Secrecy.NONE
    if words[0] in _OF_A_SWITCH:
        return Secrecy.IF_RANDOM
    if last in _CERTAIN or (last in ("key", "token") and before in _OF_A_SERVICE):
        return Secrecy.CERTAIN
    return Secrecy.ON_A_COMMAND_LINE if last == "token" else Secrecy.IF_RANDOM


def is_secret_setting(name: str, value: str) -> bool:
    """For an option on a command line, or an environment variable."""
    level = secrecy(name)
    if level is Secrecy.NONE or not value or value.lower() in _NO_VALUE:
        return False
    if level is Secrecy.ON_A_COMMAND_LINE:  # a vocabulary's token is a number, <s> or [CLS]
        return not (value.isdecimal() or value.startswith(("<", "[")))
    return level is Secrecy.CERTAIN or _looks_random(value)


def secrets_in(text: str) -> Iterator[Span]:
    """Their places, in no order. They may overlap."""
    for shape in _SHAPES:
        yield from (match.span() for match in shape.finditer(text))
    for setting in _SETTINGS:
        yield from (match.span(1) for match in setting.finditer(text))
    lowered = text.encode("ascii", "replace").lower()  # unlike `str.lower`, it keeps the length
    for ending in _NAME_ENDINGS:
        word, at = ending.encode(), 0
        while (at := lowered.find(word, at)) >= 0:
            at += len(word)
            if match := _ASSIGNED.match(text, at):
                span = match.span("quoted" if match["quoted"] else "bare")
                if _is_secret_value(_name_before(text, at), match):
                    yield span
                at = max(at, span[1] - _MAX_NAME)


def _name_before(text: str, end: int) -> str:
    match = _NAME.search(text[max(0, end - _MAX_NAME) : end])
    return match[0] if match else ""


def _is_secret_value(name: str, match: re.Match[str]) -> bool:
    """In code, the value may be an expression or the next item of a list, so it must look real."""
    value = match["quoted"] or match["bare"]
    if name.startswith("--") and not match["quoted"]:
        return is_secret_setting(name, value) and _is_mixed(value) and not value.startswith("-")
    level = secrecy(name)
    if level is Secrecy.NONE or not (match["equals"] or match["comma"]):
        return False
    if level is Secrecy.CERTAIN and match["equals"]:
        if match["quoted"]:
            return value.lower() not in _NO_VALUE and not value.startswith(("{", "$", "<"))
        return _is_mixed(value)
    return _looks_random(value)


def _is_mixed(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _looks_random(value: str) -> bool:
    return bool(_UUID.fullmatch(value)) or any(map(_is_mixed, _RUN.findall(value)))
