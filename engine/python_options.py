"""Reads the options that a command line gives to Python itself, as the interpreter does."""

from collections.abc import Iterable

_ISOLATING = "IES"  # each keeps Python from importing a `sitecustomize` on PYTHONPATH
_WITH_A_VALUE = "WX"
_LAST = "cm"  # what follows belongs to the program


def isolating_option(arguments: Iterable[str]) -> str | None:
    """The option that keeps our start-up out, such as "-I". `arguments` follow `python`."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
        elif word in ("-", "--") or not word.startswith("-"):
            return None
        elif not word.startswith("--"):
            for end, letter in enumerate(word[1:], start=2):
                if letter in _ISOLATING:
                    return f"-{letter}"
                if letter in _LAST:
                    return None
                if letter in _WITH_A_VALUE:
                    if end == len(word):
                        next(words, None)
                    break
    return None
