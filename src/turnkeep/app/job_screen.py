"""A background job's latest output, as it arrives."""

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from turnkeep.app.dialogs import Dialog
from turnkeep.app.transcript.blocks import Code
from turnkeep.app.transcript.view import Transcript

if TYPE_CHECKING:
    from turnkeep.toolsets import Job


class JobScreen(Dialog[bool]):
    """It gives True if the job is to be stopped."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("s", "answer(True)", show=False)]

    def __init__(self, job: "Job") -> None:
        super().__init__(f"Job {job.id}: {job.command}", "S stop it · Esc close")
        self._job, self._output = job, Code("")
        self._text = Transcript([self._output])

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._text

    def on_mount(self) -> None:
        self._show()
        self.set_interval(0.25, self._show)

    def _show(self) -> None:
        self._output.source = f"{self._job.tail().rstrip()}\n[{state_of(self._job)}]".lstrip("\n")
        self._output.changed()
        self._text.changed()


def state_of(job: "Job") -> str:
    if job.is_running:
        return "running"
    return "stopped" if job.status is None or job.status < 0 else f"exit status {job.status}"
