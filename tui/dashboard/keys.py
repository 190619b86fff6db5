"""Every command, once. The bindings, the footer, the help and the palette are made from this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import questions
from .actions import Actions
from .metrics import Subject
from .panes.table import TablePane
from .replaying import replay_beside
from .spans import Line, safe, width_of
from .tabs import TABS
from .widgets.bar import Item

MAX_PALETTE_CHOICES = 300  # of one kind


@dataclass(frozen=True)
class Command:
    keys: str  # as Textual names them, with commas between
    shown: str  # in the help; empty if the command before covers it
    text: str
    run: Callable[[Actions], object]
    live: bool = False  # it needs a script


def _tab(title: str) -> Command:
    key = TABS[title].key
    shown = "1-9 T" if key == "1" else ""
    return Command(key, shown, "show a pane", lambda d: d.panes.show_tab_titled(title))


def _table(action: Callable[[TablePane[Any]], None]) -> Callable[[Actions], None]:
    return lambda d: d.panes.with_table(action)


def _filter(d: Actions) -> None:
    d.panes.with_table(lambda table: d.ask(questions.filter_table(table)))


def _until(d: Actions) -> None:
    if d.session.live():
        d.ask(questions.run_until(d.session))


def _restart(d: Actions) -> None:
    async def attempt(step: int | None, agreed: list[str]) -> None:
        if files := await d.session.restart(step, agreed):
            d.ask(questions.risk_files(d.session, files, lambda: d.start(attempt(step, files))))
            d.repaint()

    session = d.session
    if session.seat.is_attached:
        d.view.say("Only the dashboard of `tui run` can restart a script.")
    elif session.restarter is None:
        d.view.say("There is no script to restart.")
    elif session.view.ended or session.live():
        d.ask(questions.restart(session, lambda step: d.start(attempt(step, []))))


def _replay(d: Actions) -> None:
    view = d.view
    full = [capsule for capsule in view.history.capsules() if capsule.kind == "full"]
    chosen = (view.selected.step, view.selected.rank) if view.selected else None
    if view.history.replayed():
        _restart(d)
    elif full:
        capsule = next((one for one in full if (one.step, one.rank) == chosen), full[0])
        view.say(d.step_aside(partial(replay_beside, capsule.path)), "accent")
    else:
        view.say("No step was kept in a capsule.")


def _python(d: Actions) -> None:
    if d.session.live():
        d.panes.show_tab(d.panes.python)
        d.ask(questions.python(d.session))


def _input(d: Actions) -> None:
    if d.session.seat.is_attached:
        d.view.say("Only the dashboard of `tui run` can type to a script.")
    elif d.session.live():
        d.panes.show_tab(d.panes.output)
        d.view.go_to(None)
        d.ask(questions.script_input(d.session))


def _bring_up(d: Actions, subject: Subject) -> None:
    d.panes.alone = None
    d.panes.toggle_alone(d.panes.charts.bring_up(subject))


SECTIONS = {
    "Run": (
        Command("space", "space", "run or pause", lambda d: d.session.toggle(), True),
        Command("n", "n", "next step", lambda d: d.session.next_step(), True),
        Command("s", "s", "next microbatch", lambda d: d.session.next_microbatch(), True),
        Command("g", "g", "go to a step", lambda d: d.ask(questions.go_to(d.session))),
        Command("f", "f", "next finding", lambda d: d.session.next_finding()),
        Command("u", "u", "run until a condition", _until, True),
        Command("x", "x", "stop the script, and stay", lambda d: d.session.stop(), True),
        Command("r", "r", "restart, and run to a step", _restart, True),
        Command("R", "R", "replay the bad step", _replay),
        Command("p,colon", "p", "Python in the paused frame", _python, True),
        Command("i", "i", "type to input() or pdb", _input, True),
        Command("D", "D", "detach: the script goes on", lambda d: d.detach(), True),
        Command("q", "q  ^c", "quit", lambda d: d.leave()),
    ),
    "History and charts": (
        Command("left", "← →", "move by a step", lambda d: d.view.move(-1)),
        Command("right", "", "", lambda d: d.view.move(1)),
        Command(
            "shift+left,less_than_sign", "< >", "move by a tenth", lambda d: d.view.move(-1, True)
        ),
        Command("shift+right,greater_than_sign", "", "", lambda d: d.view.move(1, True)),
        Command("plus,equals_sign", "+", "zoom in", lambda d: d.view.zoom(2)),
        Command("minus", "-", "zoom out", lambda d: d.view.zoom(0.5)),
        Command("0", "0", "show the whole run", lambda d: d.view.reset_zoom()),
        Command("left_square_bracket", "[", "pan back", lambda d: d.view.pan(-1)),
        Command("right_square_bracket", "]", "pan forward", lambda d: d.view.pan(1)),
        Command("l", "l", "log scale", lambda d: d.panes.toggle_look("log")),
        Command("m", "m", "smooth", lambda d: d.panes.toggle_look("smooth")),
        Command("c", "c C", "more charts: lr, logged, …", lambda d: d.panes.turn_charts(1)),
        Command("C", "", "", lambda d: d.panes.turn_charts(-1)),
    ),
    "Panes": (
        *map(_tab, TABS),
        Command("tab", "tab", "move the focus", lambda d: d.screen.focus_next()),
        Command("shift+tab", "", "", lambda d: d.screen.focus_previous()),
        Command("z", "z", "full screen", lambda d: d.panes.toggle_alone()),
        Command(
            "e", "e", "read the findings in full", lambda d: d.panes.toggle_alone(d.panes.findings)
        ),
        Command(
            "S", "S", "setup: weights and batch", lambda d: d.panes.toggle_alone(d.panes.setup)
        ),
        Command("t", "t", "next track, or all together", lambda d: d.view.next_track()),
        Command("k", "k", "next rank, or all together", lambda d: d.view.next_rank()),
        Command("d", "d", "dark or light theme", lambda d: d.switch_theme()),
        Command("question_mark,f1", "?", "help", lambda d: d.panes.toggle_alone(d.panes.help)),
        Command("escape", "esc", "back, or to the latest step", lambda d: d.panes.back()),
    ),
    "Parameters and Layers": (
        Command("slash", "/", "filter", _filter),
        Command("o", "o", "sort by the next column", _table(TablePane.sort_by_next)),
        Command("O", "O", "reverse the order", _table(TablePane.reverse)),
        Command("v", "v", "fold by module", _table(TablePane.toggle_tree)),
    ),
}
COMMANDS = [command for section in SECTIONS.values() for command in section]
_BY_SHOWN = {command.shown.split(" ")[0]: command for command in COMMANDS}


def help_sections(live: bool) -> dict[str, list[tuple[str, str]]]:
    sections = {
        title: [(c.shown, c.text) for c in commands if c.shown and (live or not c.live)]
        for title, commands in SECTIONS.items()
    }
    panes = ", ".join(f"{tab.key} {title}" for title, tab in TABS.items())
    sections["Panes"].insert(1, ("", panes))
    sections["Panes"].append(("^p", "command palette"))
    sections["Parameters and Layers"].append(("enter", "inspect, or open a module"))
    return sections


def palette(d: Actions) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Each entry's title, its key, and what it does. Titles may hold text from the script."""
    for command in COMMANDS:
        usable = d.session.controls or not command.live
        if usable and command.shown not in ("", "1-9 T", "tab", "← →", "< >"):
            title = command.text[0].upper() + command.text[1:]
            yield title, command.shown, partial(command.run, d)
    for pane in d.panes.tabs:
        yield f"Pane: {pane.TITLE}", TABS[pane.TITLE].key, partial(d.panes.show_tab, pane)
    for subject in d.panes.charts.subjects[:MAX_PALETTE_CHOICES]:
        yield f"Chart: {safe(subject.title)}", "", partial(_bring_up, d, subject)
    for title in d.panes.table.SORTS:
        sort = partial(TablePane.sort_by, title=title)
        yield f"Sort by {title}", "", partial(d.panes.with_table, sort)
    if len(tracks := d.view.history.tracks(d.view.table_rank)) > 1:
        yield "Track: all together", "", partial(d.view.choose_track, None)
        for track in tracks[-MAX_PALETTE_CHOICES:]:
            yield f"Track: {safe(track.name)}", "", partial(d.view.choose_track, track.track)
    if len(d.view.ranks) > 1:
        yield "Rank: all together", "", partial(d.view.choose_rank, None)
        for rank in d.view.ranks[:MAX_PALETTE_CHOICES]:
            yield f"Rank: {rank}", "", partial(d.view.choose_rank, rank)


def _hints(d: Actions) -> list[tuple[str, str]]:
    """The most useful first."""
    session, view, panes = d.session, d.view, d.panes
    charts = [("l", "log"), ("m", "smooth"), ("+", "zoom"), ("[", "pan"), ("z", "full screen")]
    if session.is_over:
        run = [("←→", "history"), ("g", "go to"), *[("f", "next finding")] * bool(view.listed)]
        run += [("r", "restart")] * bool(session.restarter)
    else:
        run = [("space", "pause" if view.state.state == "running" else "run"), ("n", "step")]
        run += [("s", "microbatch"), ("g", "go to"), ("←→", "history"), ("f", "finding")]
    several = [("k", "rank")] * (len(view.ranks) > 1)
    several += [("t", "track")] * (len(view.history.tracks(view.table_rank)) > 1)
    extra = [] if session.is_over else [("p", "Python"), ("u", "until")]
    own = [hint for hint in panes.front.HINTS if hint[0] != "i" or session.has_input]
    first = [("esc", "back")] if panes.alone else []
    first += [("i", "type to the script")] * (session.question is not None)
    if any(panel.has_focus for panel in panes.charts.panels):
        first += charts
    elif panes.findings.has_focus:
        first += [("↑↓", "select"), ("enter", "jump to it")]
    elif panes.alone:
        first += [hint for hint in own if hint[0] != "z"]
    return list(dict.fromkeys([*first, *run, *several, *own[:2], *extra, *own, *charts]))


def footer(d: Actions, width: int) -> tuple[list[Item], list[Item]]:
    def item(key: str, text: str) -> Item:
        line: Line = [(f" {key}", "key"), (f" {text} ", "muted")]
        command = _BY_SHOWN.get(key)
        return line, partial(d.perform, command.run) if command else None

    left, right = [], [item("?", "help"), item("q", "quit")]
    if d.session.seat.is_attached and not d.session.is_over:
        right.insert(0, item("D", "detach"))
    room = width - sum(width_of(line) for line, _ in right)
    for hint in _hints(d):
        entry = item(*hint)
        if width_of(entry[0]) <= room:
            room -= width_of(entry[0])
            left.append(entry)
    return left, right
