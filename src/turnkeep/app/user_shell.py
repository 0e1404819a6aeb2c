"""`!command`: it runs at once, beside any turn, and its output goes with the next prompt."""

import asyncio

from turnkeep.app.transcript.calls import Command
from turnkeep.app.window import Window

_SECONDS = 600


class UserShell:
    def __init__(self, app: Window) -> None:
        self._app = app
        self._running: set[asyncio.Task[None]] = set()

    def start(self, command: str) -> None:
        task = asyncio.create_task(self._run(command))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        self._app.attempt(lambda: task)

    def stop(self) -> bool:
        """Whether any was running."""
        return any([task.cancel() for task in self._running])  # noqa: C419

    async def idle(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    async def _run(self, command: str) -> None:
        from turnkeep.toolsets import run_shell

        app, call = self._app, Command(f"!{command}")
        call.opened = True
        app.show(call)
        redact = app.session.redactor()

        def show(tail: str) -> None:
            call.progress({"output": tail})
            call.changed()
            app.transcript.changed()

        try:
            output = await run_shell(command, app.folder, _SECONDS, redact=redact, on_output=show)
        except BaseException:
            call.become("stopped")
            raise
        else:
            call.finish(str(output), "done" if output.status == 0 else "failed")
        finally:
            app.transcript.changed()
        app.extras.outputs.append((command, str(output)))
        app.show_tray()
