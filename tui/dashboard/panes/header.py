"""The top of the screen: where the run stands, and what the user should know about it."""

import difflib
import os
from collections.abc import Hashable

from engine.conditions import NAMES, spelling
from engine.history import RunState
from engine.records.run import Paused, RunEnded

from ...reports.replay_verdict import verdict
from ...text import counted, duration, number
from ..numbers import figure, meter
from ..session import Session
from ..spans import Line, Span, joined, spread, styled, tail, width_of, wrap
from ..widgets.panel import Panel

BADGES: dict[str, Span] = {
    "starting": ("running", "good"),
    "running": ("running", "good"),
    "paused": ("paused", "warning"),
    "finished": ("finished", "accent"),
    "stopped": ("finished", "accent"),
    "failed": ("failed", "error"),
}
SCRIPT_CELLS = 24
METER_CELLS = 12
MAX_NOTE_ROWS = 4
MAX_FILE_ROWS = 6
RISK_TEXT = (
    "These files were written during this run. A restart runs the script from its top, so it may"
    " replace, delete, append to or resume from them:"
)
LEGEND_SHARE = 0.45  # of the width: a longer legend gets a row of its own


class Header(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._view = session.view
        self.legend: Line = []

    def inputs(self) -> Hashable:
        session, view = self._session, self._view
        doing = (
            session.quitting,
            session.stopping,
            session.restarting,
            len(session.files_at_risk),
            session.question,
            session.is_quiet,
        )
        return view.stamp, view.window(), view.message, doing, session.repeat_note, *self.legend

    def draw(self, width: int, height: int) -> list[Line]:
        notes = [line for text, role in self._notes() for line in wrap(text, width - 1, role, " ")]
        notes = self._files_at_risk(width) or notes[:MAX_NOTE_ROWS]
        lines = [
            styled(self._summary(width), "bar"),
            self._situation(width),
            *notes,
        ]
        if width_of(self.legend) > width * LEGEND_SHARE:
            lines.append([(" ", ""), *self.legend])
        if len(lines) != height:
            self.styles.height = len(lines)
        return lines

    def _summary(self, width: int) -> Line:
        view, state = self._view, self._view.state
        word, role = BADGES[state.state]
        counts = [*self._counts(), (" ", "")]
        # Each part has the turn at which it goes when room is short. Those at 0 never go.
        parts: list[tuple[int, Line]] = [
            (1, [(tail(_script(state), max(SCRIPT_CELLS, width // 3)), "bold")]),
            (2, [(_devices(state.devices), "muted")]),
            (0, [(f" {word} ", f"{role} badge")]),
            (0, _our_step(state)),
            (3, _trainers_step(state)),
            (4, self._microbatch()),
            (6, [(_speed(state), "muted")]),
            (8, [] if state.progress is None else meter(state.progress, METER_CELLS)),
            (5, [(_progress(state), "")]),
            (3, [(self._ranks(), "" if view.rank is None else "accent")]),
        ]
        for turn in range(9, 0, -1):
            left = [(" ", ""), *joined(p for t, p in parts if t < turn and width_of(p))]
            if width_of(left) + width_of(counts) + 1 <= width:
                break
        return spread(left, counts, width)

    def _microbatch(self) -> Line:
        state = self._view.state
        usual = state.microbatches
        if self._view.ended or (max(state.microbatch, usual or 0) < 2 and not _mid_step(state)):
            return []
        of = f"/{usual}" if usual and usual >= state.microbatch else ""
        return [(f"microbatch {state.microbatch}{of}", "")]

    def _ranks(self) -> str:
        view = self._view
        if len(view.ranks) < 2:
            return ""
        return f"{len(view.ranks)} ranks" if view.rank is None else f"rank {view.rank}"

    def _counts(self) -> Line:
        findings = self._view.findings
        errors = sum(finding.severity == "error" for finding in findings)
        warnings = len(findings) - errors
        return joined(
            [
                [(counted(errors, "error"), "error bold")] if errors else [],
                [(counted(warnings, "warning"), "warning bold")] if warnings else [],
            ]
        )

    def _situation(self, width: int) -> Line:
        view = self._view
        right = []
        if view.track is not None:
            names = {track.track: track.name for track in view.history.tracks(view.table_rank)}
            right.append([(f"track {tail(names.get(view.track, ''), SCRIPT_CELLS)}", "accent")])
        first, last = view.window()
        if first > view.first or last < view.last:
            right.append([(f"steps {first}–{last}", "accent")])
        left = self._news()
        if not left and width_of(self.legend) <= width * LEGEND_SHARE:
            right.append(self.legend)
        if view.cursor is not None:
            past: Line = [(f" viewing step {view.cursor} ", "accent badge")]
            left = joined([past, left or [("Esc returns to the latest", "muted")]])
        return spread(
            [(" ", ""), *(left or self._standing())], [(" ", ""), *joined(right), (" ", "")], width
        )

    def _news(self) -> Line:
        session = self._session
        if self._view.message:
            return [self._view.message]
        if session.stopping and not self._view.ended:
            again = "q" if session.quitting else "x"
            return [(f"Waiting for the script to end… {again} again terminates it.", "warning")]
        if session.restarting:
            return [("Restarting the script…", "warning")]
        if session.question is not None:
            return [("The script may be waiting for input: press i to type to it.", "warning")]
        return []

    def _standing(self) -> Line:
        state = self._view.state
        if state.pause:
            return self._pause(state.pause)
        if state.end:
            return [(_ending(state.end), "error" if state.state == "failed" else "muted")]
        if state.stopping:
            return [(f"Waiting for the script to end: {state.stopping}.", "muted")]
        if self._session.is_quiet:
            return [("No news from the script for a while. If it wants input, press i.", "muted")]
        if state.state == "starting":
            return [("Starting: waiting for the script's first backward pass…", "muted")]
        following = self._session.controls is None and not self._view.ended
        return [("Following the recording.", "muted")] if following else []

    def _pause(self, pause: Paused) -> Line:
        view = self._view
        points = {
            "backward": f"After microbatch {pause.microbatch}",
            "before-update": "Before the optimizer writes",
            "step": f"After step {pause.step}",
            "script": "At engine.pause",
        }
        texts = [points[pause.point], pause.reason]
        if pause.reason == "finding":
            texts = [self._cause(pause) + f", {texts[0].lower()}" * (pause.point != "script")]
        parts = [[(text, "")] for text in texts if text]
        backwards = view.history.microbatches(pause.rank)
        if pause.point == "backward" and backwards:
            parts.append([("its loss ", "muted"), figure(backwards[-1].loss)])
            parts.append([("grad norm ", "muted"), figure(backwards[-1].grad_norm)])
        if pause.place:
            parts.append([(view.where(pause.place.file, pause.place.line), "muted")])
        return joined(parts, " · ")

    def _cause(self, pause: Paused) -> str:
        findings = self._view.findings
        is_spike = any(spike.step == pause.step for spike in self._view.spikes)
        if is_spike and all(finding.step != pause.step for finding in findings):
            return "On a spike"
        return "On a finding" if findings else "On a NaN or Inf from another rank"

    def _files_at_risk(self, width: int) -> list[Line]:
        files = self._session.files_at_risk
        if not files:
            return []
        names = [self._view.where(file, None) for file in files]
        shown = names if len(names) <= MAX_FILE_ROWS else names[: MAX_FILE_ROWS - 1]
        lines = wrap(RISK_TEXT, width - 1, "warning", " ")
        lines += [[("   " + tail(name, width - 4), "bold")] for name in shown]
        if rest := names[len(shown) :]:
            folders = dict.fromkeys(f"{os.path.dirname(name) or '.'}/" for name in rest)
            lines += wrap(f"and {len(rest):,} more, in {', '.join(folders)}", width - 1, "", "   ")
        return lines[: MAX_FILE_ROWS + MAX_NOTE_ROWS]

    def _notes(self) -> list[Span]:
        view, state = self._view, self._view.state
        notes = [(view.notice, "accent")] if view.notice else []
        if not (view.ended or (seat := self._session.seat).drives):
            notes.append((_looking(seat.other_driver), "accent"))
        asked = state.run.device if state.run else None
        if asked and not all(_is_on(device, asked) for device in state.devices):
            weights = ", ".join(state.devices)
            notes.append((f"You asked for {asked}, but the weights are on {weights}.", "warning"))
        notes += [(self._awaiting(name), "warning") for name in state.awaited]
        if replayed := view.history.replayed():
            text, tone = verdict(replayed)
            notes.append((f"{text[0].upper()}{text[1:]}.", tone))
        if self._session.repeat_note:
            notes.append(self._session.repeat_note)
        return notes + [(text, "muted") for text in view.history.notices()]

    def _awaiting(self, name: str) -> str:
        view = self._view
        known = [*NAMES, *(spelling(key.name) for key in view.history.series("log"))]
        guess = "".join(f" Is it {near}?" for near in difflib.get_close_matches(name, known, 1))
        when = "never logged" if view.ended else "has not logged so far"
        return f"The condition names {name}, which the script {when}.{guess}"


def _looking(driver: str) -> str:
    if driver:
        return f"You are only looking: {driver} drives."
    return "Nobody drives now. Space, n, p or any other such key takes over."


def _of(total: int | None) -> str:
    return f"/{total}" if total else ""


def _our_step(state: RunState) -> Line:
    has_total = state.progress is not None and state.script_step is None
    return [(f"step {state.step or 0}", "bold"), (_of(state.total_steps) * has_total, "muted")]


def _trainers_step(state: RunState) -> Line:
    if state.script_step is None:
        return []
    return [(f"trainer {state.script_step}", ""), (_of(state.script_total), "muted")]


def _mid_step(state: RunState) -> bool:
    return state.pause is not None and state.pause.point == "backward"


def _script(state: RunState) -> str:
    argv = list(state.argv)
    return " ".join(argv[:2]) if argv[:1] == ["-m"] else "".join(argv[:1]).rpartition("/")[2]


def _devices(devices: tuple[str, ...]) -> str:
    return "+".join(devices) if len(devices) < 3 else f"{devices[0]} +{len(devices) - 1}"


def _is_on(device: str, asked: str) -> bool:
    return asked in ("auto", device, device.partition(":")[0])


def _speed(state: RunState) -> str:
    rate = state.steps_per_s
    if not rate:
        return ""
    return f"{number(rate)} steps/s" if rate >= 1 else f"{number(1 / rate)} s/step"


def _progress(state: RunState) -> str:
    if state.progress is None:
        return ""
    left = f", {duration(state.time_left_s)} left" if state.time_left_s else ""
    return f"{int(state.progress * 100)}%{left}"


def _ending(end: RunEnded) -> str:
    if end.status == "completed":
        return "The script ran to its end."
    if end.status == "stopped":
        why = end.message or "stopped"
        return f"The script was {why}." if why.startswith("stopped") else f"Stopped: {why}."
    how = f"was killed by {end.signal}" if end.signal else f"exited with status {end.exit_code}"
    return f"The script {how}" + (f": {end.message}" if end.message else ".")
