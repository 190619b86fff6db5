"""Each parameter group's settings, and whether its updates follow the published rule."""

from functools import partial

from engine.records.updates import GroupCheck

from ...text import counted
from ..numbers import figure
from ..spans import Line, Span, fit, styled, wrap
from ..widgets.columns import Column, Columns
from .pane import Pane, Row

MAX_TRACKS = 100  # of a sweep, the latest
STATES: dict[str, Span] = {
    "checked": ("✓ checked", "good"),
    "mismatch": ("✕ mismatch", "error bold"),
    "unchecked": ("? unchecked", "warning"),
}


class Optimizer(Pane):
    TITLE = "Optimizer"

    def draw(self, width: int, height: int) -> list[Line]:
        view, history, rank = self.view, self.view.history, self.view.table_rank
        tracks = [t for t in history.tracks(rank) if view.track in (None, t.track)]
        steps = {step.track: step for step in history.steps(view.cursor, rank)}
        checks = {check.track: check for check in history.update_checks(view.cursor, rank)}
        crowded = f"the last {MAX_TRACKS} tracks" if len(tracks) > MAX_TRACKS else ""
        self.note_origin(max((step.step for step in steps.values()), default=None), crowded)
        if not tracks:
            return self.empty("No optimizer has been seen.", width)
        tracks = tracks[-MAX_TRACKS:]
        longest = max((len(group.name) for track in tracks for group in track.groups), default=0)
        columns = Columns(
            [
                Column("  group", 7, grow_to=longest + 2),
                Column("tensors", 7, right=True, spare=3),
                Column("lr", 8, right=True),
                Column("decay", 7, right=True),
                Column("expected", 8, right=True),
                Column("actual", 8, right=True),
                Column("error/tol", 9, right=True, spare=1),
                Column("state", 11),
            ],
            width - 2,
        )
        rows: list[Row] = []
        for track in tracks:
            step, check = steps.get(track.track), checks.get(track.track)
            facts = [track.optimizer] if track.optimizer != track.name else []
            facts.append(counted(step.track_step + 1, "update") if step else "no update yet")
            if check and step and check.step != step.step:
                facts.append(f"last checked at step {check.step}")
            if check and 0 < check.checked_updates < check.updates:
                facts.append(f"{check.checked_updates / check.updates:.0%} checked")
            if track.place:
                facts.append(view.where(track.place.file, track.place.line))
            rows.append([(track.name, "bold"), ("  " + " · ".join(facts), "muted")])
            verdicts = {group.group: group for group in check.groups} if check else {}
            for index, group in enumerate(track.groups):
                settings = [
                    figure(values[index] if index < len(values) else None)
                    for values in ((step.lrs, step.weight_decays) if step else ([], []))
                ]
                cells = [("  " + group.name, ""), (str(len(group.params)), "muted"), *settings]
                rows.append(partial(_group, columns, cells, verdicts.get(index), width - 2))
            for reason in dict.fromkeys(v.reason for v in verdicts.values() if v.reason):
                rows += wrap(reason, width - 2, "muted", "  ")
        return [[(" ", ""), *columns.header()], *self.sheet(rows, width, height - 1)]


def _group(columns: Columns, cells: list[Span], check: GroupCheck | None, width: int) -> Line:
    check = check or GroupCheck(group=0, state="unchecked")
    figures = map(figure, (check.expected_norm, check.actual_norm, check.error_ratio))
    line = fit(columns.row([*cells, *figures, STATES[check.state]]), width)
    return styled(line, "error-row") if check.state == "mismatch" else line
