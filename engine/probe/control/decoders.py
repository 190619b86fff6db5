"""Finds what turns token ids into text among the script's variables."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..script.frames import user_frames
from ..script.variables import attribute, is_a, variables

MAX_DEPTH = 2  # beneath a variable, as in `corpus.dictionary.idx2word`
MAX_NAMES = 200  # of one object or dict; a larger one holds data
MAX_SEARCHED = 20_000
_PACKAGES = {"transformers", "tokenizers", "tiktoken", "sentencepiece"}
_TABLES = {"itos", "itoc", "i2c", "idx2word", "idx2char", "id2word", "id2token", "id_to_token"}
_TABLES |= {"idx_to_char", "idx_to_token", "ix_to_char", "index_to_word"}
_INVERSE_TABLES = {"stoi", "ctoi", "c2i", "word2idx", "char2idx", "token2id", "char_to_idx"}

Decode = Callable[[list[int]], Any]


class Decoder(NamedTuple):
    name: str
    decode: Decode


def find_decoder(ids: list[int], may_run_script: bool) -> Decoder | None:
    """The most trusted one that makes text of these ids, which may be the script's own `decode`."""
    allowed = (pair for pair in _reachable() if may_run_script or _has_no_script_code(pair[1]))
    found = [(made, name) for name, value in allowed if (made := _decoder(name, value))]
    for (_, decode), name in sorted(found, key=lambda each: each[0][0]):
        if decoded(decode, ids) is not None:
            return Decoder(name, decode)
    return None


def _has_no_script_code(value: Any) -> bool:
    kind = type(value)
    return kind in (dict, list, tuple, str) or str(kind.__module__).partition(".")[0] in _PACKAGES


def decoded(decode: Decode, ids: list[int]) -> str | None:
    try:
        text = decode(ids)
    except Exception:  # an id that it does not know, or the `decode` of an autoencoder
        return None
    return text if type(text) is str else None


def _reachable() -> Iterator[tuple[str, Any]]:
    """Breadth first, so that the shortest name wins."""
    frames = user_frames(sys._getframe())
    scopes = [scope for frame in frames for scope in (variables(frame), frame.f_globals)]
    level = [(name, value) for scope in scopes for name, value in list(scope.items())]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH + 1):
        yield from level
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen and len(below) < MAX_SEARCHED and not name.startswith("__"):
                seen.add(id(value))
                below += [(f"{name}.{key}", item) for key, item in _members(value)]
        level = below


def _members(value: Any) -> list[tuple[str, Any]]:
    if is_a(value, (ModuleType, type, FunctionType, Tensor)):
        return []
    try:
        held = value if is_a(value, dict) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    items = dict.items(held) if is_a(held, dict) and dict.__len__(held) <= MAX_NAMES else ()
    return [(key, item) for key, item in items if type(key) is str]


def _decoder(name: str, value: Any) -> tuple[int, Decode] | None:
    """With its rank: the lower, the more trusted."""
    last, kind = name.rpartition(".")[2].lower(), type(value)
    if not is_a(value, (nn.Module, type)) and callable(attribute(kind, "decode")):
        if any(str(base.__module__).partition(".")[0] in _PACKAGES for base in kind.__mro__):
            # A bare `tokenizers.Tokenizer` drops the special tokens.
            return int(kind.__name__ == "Tokenizer"), value.decode
        if any(word in f"{last} {kind.__name__.lower()}" for word in ("token", "vocab")):
            return None if is_a(value, (bytes, bytearray)) else (2, value.decode)
    if last == "decode" and kind is FunctionType:
        return 1, value
    if last in _TABLES and kind in (dict, list, tuple, str):
        return 3, _by_table(value if kind is dict else dict(enumerate(value)))
    if last in _INVERSE_TABLES and is_a(value, dict):
        return 4, _by_table({at: token for token, at in dict.items(value) if type(at) is int})
    return None


def _by_table(table: dict[Any, Any]) -> Decode:
    """Characters are joined directly, and words with spaces. Either may have special tokens."""
    characters = sum(type(token) is str and len(token) == 1 for token in table.values())
    between = "" if 2 * characters > len(table) else " "
    return lambda ids: between.join(table[at] for at in ids)
