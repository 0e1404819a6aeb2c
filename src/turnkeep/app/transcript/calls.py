"""The rows of tool calls. Edits, commands and sub-agents each have a look of their own."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from rich.text import Text

from turnkeep.app.transcript import diffs
from turnkeep.app.transcript.blocks import Block, Fold, bounded, count_lines
from turnkeep.app.transcript.look import NARROWEST, Look, hang, one_line
from turnkeep.app.wording import counted, plain
from turnkeep.core.messages import as_text

State = Literal["running", "waiting", "done", "failed", "denied", "stopped"]

_MARKS: dict[State, tuple[str, str]] = {
    "running": ("…", "muted"),
    "waiting": ("?", "warning"),
    "done": ("✓", "good"),
    "failed": ("✗", "bad"),
    "denied": ("-", "warning"),
    "stopped": ("-", "muted"),
}
_WITHOUT_A_RESULT = {"waiting": "waits for approval", "stopped": "stopped"}
_ENDING = re.compile(r"^\[(exit status -?\d+|stopped at its time limit|interrupted)[^\n]*", re.M)
_JOB = re.compile(r"\[(job \d+) is running\]\Z")
_BAR = "  │ "
_FOLDED_DIFF_ROWS = 10
_OPEN_DIFF_ROWS = 400
_FOLDED_OUTPUT_LINES = 4
_LONGEST_DIFF_LINE = 1000


class Call(Fold):
    """A tool call, and in time its result."""

    def __init__(self, name: str, arguments: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.arguments = arguments or {}
        self.received = 0
        """Characters of its arguments, while they arrive."""
        self.result: str | None = None
        self.state: State = "running"

    def finish(self, content: Any, state: State = "done") -> None:
        self.result = as_text(content)
        self.become(state)

    def become(self, state: State) -> None:
        self.state = state
        self.changed()

    def progress(self, data: Mapping[str, Any]) -> None:
        """What the tool says of itself while it runs."""

    def draw(self, look: Look) -> list[Text]:
        mark, tone = _MARKS[self.state]
        heading = Text.assemble(
            self.arrow(look), look.text(f"{mark} ", tone), look.text(one_line(self.name), "bold")
        )
        outcome, room = self.outcome(look), look.width - heading.cell_len - 2
        subject = one_line(self.subject, max(room - outcome.cell_len - 3, room // 2, 2))
        parts = filter(None, (look.text(subject, "muted"), outcome))
        heading = Text.assemble(heading, "  ", look.text(" → ", "muted").join(parts))
        inner = _narrower(look)
        body = self.whole(inner) if self.is_open(look) else self.glimpse(inner)
        bar = look.text(_BAR, "faint")
        return [look.clipped(heading), *hang(bar, body, bar)]

    @property
    def subject(self) -> str:
        if self.received and not self.arguments:
            return f"{self.received:,} characters"
        return plain(next(iter(self.arguments.values()), ""))

    def outcome(self, look: Look) -> Text:
        if self.result is None:
            return look.text(_WITHOUT_A_RESULT.get(self.state, ""), _MARKS[self.state][1])
        is_long = "\n" in self.result.strip() and self.state == "done"
        words = count_lines(self.result.strip()) if is_long else one_line(self.result)
        return look.text(words, "muted")

    def glimpse(self, look: Look) -> list[Text]:
        """What shows under it while it is folded."""
        return []

    def whole(self, look: Look) -> list[Text]:
        result = "No result yet." if self.result is None else self.result.rstrip() or "No output."
        shown = look.text(bounded(result), "bad" if self.state == "failed" else None)
        return [*self.argument_lines(look), *look.wrap(shown, look.width)]

    def argument_lines(self, look: Look) -> list[Text]:
        lines = []
        for name, value in self.arguments.items():
            text = Text.assemble(look.text(f"{name}: ", "muted"), look.text(bounded(plain(value))))
            lines += look.wrap(text, look.width)
        return lines


class Edit(Call):
    _rows: list[diffs.Row] | None = None

    def progress(self, data: Mapping[str, Any]) -> None:
        if isinstance(diff := data.get("diff"), str):
            self._rows = diffs.rows_of(diff)

    @property
    def rows(self) -> list[diffs.Row]:
        """No diff is stored, so that of an earlier run is made from the call's arguments."""
        if self._rows is None and self.state == "done":
            from turnkeep.toolsets import FileChange

            old, new, whole = map(self.arguments.get, ("old_text", "new_text", "content"))
            diff = FileChange("", plain(old or ""), plain(new or whole or "")).diff
            self._rows = diffs.rows_of(diff, is_numbered=not old)
        return self._rows or []

    @property
    def subject(self) -> str:
        return plain(self.arguments.get("path") or super().subject)

    def outcome(self, look: Look) -> Text:
        return diffs.counts(self.rows, look) if self.rows else super().outcome(look)

    def glimpse(self, look: Look) -> list[Text]:
        return _diff_start(diffs.changed_only(self.rows), _FOLDED_DIFF_ROWS, 2 * look.width, look)

    def whole(self, look: Look) -> list[Text]:
        lines = _diff_start(self.rows, _OPEN_DIFF_ROWS, _LONGEST_DIFF_LINE, look)
        return lines or super().whole(look)


class Command(Call):
    tail = ""

    def progress(self, data: Mapping[str, Any]) -> None:
        self.tail = plain(data.get("output", self.tail))

    @property
    def subject(self) -> str:
        return plain(self.arguments.get("command") or super().subject)

    def outcome(self, look: Look) -> Text:
        if ending := self._ending:
            return look.text(ending[1], "bad")
        if self.state == "done":
            job = self._job
            return look.text(job[1] if job else "exit status 0", "muted")
        return super().outcome(look)

    def glimpse(self, look: Look) -> list[Text]:
        output = self.tail
        if ending := self._ending or self._job:
            output = ending.string[: ending.start()]
        elif self.result is not None:
            output = self.result.removesuffix("[no output]") if self.state == "done" else ""
        last = [line for line in output.split("\n") if line.strip()][-_FOLDED_OUTPUT_LINES:]
        return [look.clipped(look.text(line[:999].expandtabs(4), "muted")) for line in last]

    def whole(self, look: Look) -> list[Text]:
        if self.result is None:
            return [*self.argument_lines(look), *look.wrap(look.text(self.tail), look.width)]
        return super().whole(look)

    @property
    def _job(self) -> re.Match[str] | None:
        return _JOB.search(self.result or "") if self.arguments.get("background") else None

    @property
    def _ending(self) -> re.Match[str] | None:
        endings = _ENDING.finditer(self.result or "") if self.state == "failed" else ()
        return [None, *endings][-1]


class Task(Call):
    """A sub-agent. Folded it shows its latest step, and open all that it has done."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.blocks: list[Block] = []

    def outcome(self, look: Look) -> Text:
        if self._calls and self.state in ("running", "done"):
            return look.text(counted(len(self._calls), "call"), "muted")
        return super().outcome(look)

    def glimpse(self, look: Look) -> list[Text]:
        is_live = self.state == "running" and self._calls
        return [self._calls[-1].draw(look)[0][2:]] if is_live else []

    def whole(self, look: Look) -> list[Text]:
        if not self.blocks or self.state == "failed":
            return super().whole(look)
        return [*self.argument_lines(look), *(x for each in self.blocks for x in each.lines(look))]

    @property
    def _calls(self) -> list[Call]:
        return [each for each in self.blocks if isinstance(each, Call) and not each.is_void]


def row_for(tool_name: str) -> Call:
    kinds: dict[str, type[Call]] = {"edit": Edit, "write": Edit, "shell": Command, "task": Task}
    return kinds.get(tool_name, Call)(tool_name)


@lru_cache(maxsize=8)
def _narrower(look: Look) -> Look:
    """The same one each time, so that a sub-agent's blocks keep their lines."""
    return replace(look, width=max(look.width - len(_BAR), NARROWEST), unfolded=False)


def _diff_start(rows: list[diffs.Row], most: int, longest: int, look: Look) -> list[Text]:
    shown = [
        row._replace(text=row.text[:longest] + "…" * (len(row.text) > longest))
        for row in rows[:most]
    ]
    lines = diffs.diff_lines(shown, look, look.width)
    if len(rows) > most:
        lines.append(look.text(f"… {counted(len(rows) - most, 'more line')}", "muted"))
    return lines
