"""The command palette's entries. Their titles are matched and shown as text, never as markup."""

from collections.abc import Callable
from functools import partial
from typing import cast

from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content

from . import keys
from .actions import Actions


class Commands(Provider):
    def _entries(self) -> list[tuple[str, Content, Callable[[], None]]]:
        app = cast(Actions, self.app)

        def run(action: Callable[[], object]) -> None:
            action()
            app.repaint()

        return [
            (title, Content.assemble(title, "  ", (key, "dim")), partial(run, action))
            for title, key, action in keys.palette(app)
        ]

    async def discover(self) -> Hits:
        for title, shown, action in self._entries():
            yield DiscoveryHit(shown, action, text=title)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for title, shown, action in self._entries():
            if (score := matcher.match(title)) > 0:
                yield Hit(score, shown, action, text=title)
