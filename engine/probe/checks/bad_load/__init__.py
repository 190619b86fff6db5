"""Evidence for `bad-load`: skipped keys, an optimizer left behind, and the first loss after it."""

from .keys import SkippedKeysCheck as BadLoadCheck  # noqa: F401
