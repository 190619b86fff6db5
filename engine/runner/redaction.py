"""Takes secrets out of a run's records, before any sink has them."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..records.autograd import SavedTensors
from ..records.base import Record
from ..records.plain import Plain
from ..records.run import Output
from .credentials import Span, is_secret_setting, secrets_in

MARK = "<redacted>"
MIN_REMEMBERED = 6  # a shorter secret would match innocent text all over
MAX_REMEMBERED = 200
MAX_LINE = 8_192  # a longer line of output is passed on unfinished
IDLE_S = 0.2  # and so is one to which nothing has been added for this long, such as a prompt
MAX_CACHED = 4_096  # the same names come in record after record


class Redactor:
    """A secret that it has recognised once is also removed wherever else it appears."""

    def __init__(self) -> None:
        self._remembered: list[str] = []
        self._cached_text = lru_cache(MAX_CACHED)(self.text)

    @classmethod
    def for_run(cls, argv: Sequence[str], environment: Mapping[str, str]) -> "Redactor":
        redactor = cls()
        redactor.arguments(argv)
        redactor.learn(environment)
        return redactor

    def learn(self, environment: Mapping[str, str]) -> None:
        for name, value in environment.items():
            if name != "PWD" and is_secret_setting(name, value):
                self._remember(value)

    def arguments(self, words: Sequence[str]) -> list[str]:
        """Knows `--name VALUE`, `--name=VALUE` and `name=VALUE`."""
        shown = []
        for before, word in zip(["", *words], words, strict=False):
            name, equals, value = word.partition("=")
            follows_option = before.startswith("-") and "=" not in before
            if follows_option and not word.startswith("--") and is_secret_setting(before, word):
                self._remember(word)
                shown.append(MARK)
            elif equals and re.fullmatch(r"[\w.+-]+", name) and is_secret_setting(name, value):
                self._remember(value)
                shown.append(f"{name}={MARK}")
            else:
                shown.append(self.text(word))
        return shown

    def text(self, text: str, start: int = 0) -> str:
        """The text from `start` on. Line breaks stay, so that source lines keep their numbers."""
        parts: list[str] = []
        done = start
        for first, end in sorted(self._spans(text)):
            if end > done:
                mark = MARK if first >= done or not parts else ""
                parts += [text[done:first], mark, "\n" * text.count("\n", max(first, done), end)]
                done = end
        return "".join([*parts, text[done:]])

    def record(self, record: Record) -> Record:
        is_only_names = isinstance(record, SavedTensors)  # and there can be thousands a step
        return record if is_only_names else self._value(record)

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._cached_text(value)
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, dict):  # of logged numbers, or variables that `starts.py` sifts itself
            return {self._value(name): item for name, item in value.items()}
        kind: Any = type(value)
        if isinstance(value, Plain) and (names := _text_fields(kind)):
            return replace(value, **{name: self._value(getattr(value, name)) for name in names})
        return value

    def _spans(self, text: str) -> Iterator[Span]:
        for first, end in secrets_in(text):
            self._remember(text[first:end])
            yield first, end
        for secret in self._remembered:
            end = 0
            while (first := text.find(secret, end)) >= 0:
                end = first + len(secret)
                # A weak password, such as "train", is not looked for inside longer words.
                neighbours = text[first - 1 : first] + text[end : end + 1]
                if not (secret.isalpha() and any(map(str.isalnum, neighbours))):
                    yield first, end

    def _remember(self, secret: str) -> None:
        has_room = len(self._remembered) < MAX_REMEMBERED
        if has_room and len(secret) >= MIN_REMEMBERED and secret not in (MARK, *self._remembered):
            self._remembered.append(secret)
            self._cached_text.cache_clear()


@cache
def _text_fields(kind: type[Plain]) -> tuple[str, ...]:
    types = get_type_hints(kind)
    return tuple(name for name in kind.DEFAULTS if _can_hold_text(types[name]))


def _can_hold_text(kind: Any) -> bool:
    if origin := get_origin(kind):
        return origin is not Literal and any(map(_can_hold_text, get_args(kind)))
    return isinstance(kind, type) and issubclass(kind, str | Plain)


@dataclass
class _OpenLine:
    latest: Output
    text: str = ""
    passed_on: int = 0  # this much of it has gone out, and is kept to recognise the rest by
    grew_at: float = 0.0


class OutputRedactor:
    """Output comes in chunks that can split a secret, so an unfinished line is held back."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._lines: dict[str, _OpenLine] = {}  # by stream

    def feed(self, output: Output) -> Iterator[Output]:
        line = self._lines.setdefault(output.stream, _OpenLine(output))
        line.latest, line.grew_at = output, time.monotonic()
        line.text += output.text
        end = max(line.text.rfind("\n"), line.text.rfind("\r")) + 1
        if end:
            yield self._take(line, end)
            line.text, line.passed_on = line.text[end:], 0
        if len(line.text) - line.passed_on > MAX_LINE:
            yield self._take_unfinished(line)

    def release(self, only_idle: bool) -> Iterator[Output]:
        for line in self._lines.values():
            is_idle = time.monotonic() - line.grew_at > IDLE_S
            if len(line.text) > line.passed_on and (is_idle or not only_idle):
                yield self._take_unfinished(line)

    def _take(self, line: _OpenLine, end: int) -> Output:
        return replace(line.latest, text=self._redactor.text(line.text[:end], line.passed_on))

    def _take_unfinished(self, line: _OpenLine) -> Output:
        output = self._take(line, len(line.text))
        line.text = line.text[-MAX_LINE:]
        line.passed_on = len(line.text)
        return output
