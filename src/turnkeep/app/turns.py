"""Work that takes time, one job after another: turns, shell commands and compactions."""

import asyncio
from functools import partial
from itertools import chain, takewhile
from time import monotonic
from typing import Any

from turnkeep import Event, ProviderError, ProviderRequestCancelled
from turnkeep.app.approvals import Approvals
from turnkeep.app.backlog import Backlog
from turnkeep.app.drafts import Draft, Job, file_name
from turnkeep.app.transcript.blocks import Call, Prompt
from turnkeep.app.transcript.writer import STOPPED, Writer
from turnkeep.app.user_shell import UserShell
from turnkeep.app.window import Window

# Events that are already here never yield to the loop, and keys have to get a word in.
_SECONDS_BETWEEN_BREATHS = 0.003
_DOING = {
    "text": "Writing",
    "reasoning": "Thinking",
    "tool_input": "Writing a call",
    "tool_call": "Running tools",
    "tool_result": "Working",
}


class Turns:
    def __init__(
        self, app: Window, backlog: Backlog, approvals: Approvals, user_shell: UserShell
    ) -> None:
        self._user_shell = user_shell
        self._app, self._backlog, self._approvals = app, backlog, approvals
        self.idle = asyncio.Event()
        self.idle.set()
        self._running: asyncio.Task[None] | None = None
        self._unanswered: Draft | None = None

    def send(self, draft: Draft) -> None:
        self._enqueue(Job(draft, partial(self._send, draft)))

    def resume(self) -> None:
        self._enqueue(Job(Draft("/retry"), partial(self._converse, None)))

    def compact(self) -> None:
        self._enqueue(Job(Draft("/compact"), self._compact))

    def stop(self) -> None:
        """Cancel the job in hand. Those behind it go back to the composer."""
        if self._running and not self._running.cancelling():
            self._running.cancel()
        self._give_back()

    async def halt(self) -> None:
        self.stop()
        await self.idle.wait()

    def _enqueue(self, job: Job) -> None:
        self._app.queue.append(job)
        if self.idle.is_set():
            self.idle.clear()
            self._app.attempt(self._work)
        else:
            self._app.show_tray()

    async def _work(self) -> None:
        app = self._app
        try:
            while self._app.queue:
                job = self._app.queue.popleft()
                app.show_tray()
                app.transcript.follow()
                app.activity.begin("Working")
                await self._perform(job)
                app.activity.end()
                app.attempt(app.show_status, only_one_of="status")
        finally:
            self._running = None
            self.idle.set()

    async def _perform(self, job: Job) -> None:
        app, self._unanswered = self._app, None
        self._running = running = asyncio.create_task(job.run())
        try:
            await running
        except (asyncio.CancelledError, ProviderRequestCancelled):
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            app.say(STOPPED)
        except Exception as error:
            advice = "/retry goes on from here." if isinstance(error, ProviderError) else ""
            app.report(error, "Your prompt is back below." if self._unanswered else advice)
            self._give_back(self._unanswered)

    def _give_back(self, first: Draft | None = None) -> None:
        drafts = [*([first] if first else []), *(job.draft for job in self._app.queue)]
        self._app.queue.clear()
        for draft in reversed(drafts):
            self._app.composer.give_back(draft.text)
            self._app.extras = draft.extras + self._app.extras
        self._app.show_tray()

    async def _send(self, draft: Draft) -> None:
        app, self._unanswered = self._app, draft
        if draft.extras.replaces is not None:
            await app.session.arewind(draft.extras.replaces)
            draft.extras.replaces = None
            await self._backlog.show()
        await self._user_shell.idle()  # What a command typed before it prints goes with it.
        draft.extras.outputs += app.extras.outputs
        app.extras.outputs = []
        app.show_tray()
        attachments = await asyncio.to_thread(draft.attachments)
        app.remember_session()
        names = list(map(file_name, attachments))
        app.transcript.add(
            Prompt(draft.text, [*names, *(f"!{c}" for c, _ in draft.extras.outputs)])
        )
        await self._converse(draft.prompt, attachments=attachments)

    async def _converse(self, prompt: str | None, **options: Any) -> None:
        app = self._app
        writer = Writer(app.transcript.add)
        try:
            while await self._stream(writer, prompt, options) == "approval":
                app.activity.doing = "Waiting for you"
                waiting = [c for c in await app.session.apending() if c.waits_for == "approval"]
                # One question at a time, since each edit changes what the next one's diff would be.
                unasked = takewhile(lambda c: self._approvals.is_allowed(c.name), waiting[1:])
                for call in chain(waiting[:1], unasked):
                    if not await self._approvals.decide(call):
                        self._give_back()
                        raise ProviderRequestCancelled(STOPPED)
                prompt, options = None, {}
        finally:
            writer.end()
            app.transcript.changed()

    async def _stream(self, writer: Writer, prompt: str | None, options: dict[str, Any]) -> str:
        app, breathed = self._app, monotonic()
        async with app.session.astream(prompt, **options) as stream:
            async for event in stream:
                self._show(event, writer)
                if monotonic() - breathed > _SECONDS_BETWEEN_BREATHS:
                    await asyncio.sleep(0.001)
                    breathed = monotonic()
        assert event.type == "done"
        return event.reply.stop_reason

    def _show(self, event: Event, writer: Writer) -> None:
        app = self._app
        if event.type == "notice" and event.kind == "progress":
            app.activity.doing = event.text
            return
        if event.type in ("tool_call", "done"):
            self._unanswered = None  # A reply is stored, so the prompt stays whatever comes next.
        if event.type == "tool_call":
            app.attempt(app.show_status, only_one_of="status")
        app.activity.doing = _DOING.get(event.type, app.activity.doing)
        writer.event(event)
        app.transcript.changed()

    async def _compact(self) -> None:
        app = self._app
        app.activity.doing = "Compacting"
        if (summary := await app.session.acompact()) is None:
            app.say("There is too little to compact.")
            return
        app.say("From here on, the model sees this summary in place of the older turns.")
        shown = Call("Summary")
        shown.finish(summary, is_error=False)
        app.transcript.add(shown)
