"""Work that takes time, one job after another: turns, compactions and undos."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from turnkeep import ConfigError, Event, ProviderError, ProviderRequestCancelled
from turnkeep.app import undo
from turnkeep.app.approvals import Approvals
from turnkeep.app.backlog import Backlog
from turnkeep.app.drafts import Draft, Job, file_name
from turnkeep.app.transcript.blocks import Prompt
from turnkeep.app.transcript.calls import Call
from turnkeep.app.transcript.writer import STOPPED, Writer
from turnkeep.app.user_shell import UserShell
from turnkeep.app.window import Window

# Events that are already here never yield to the loop, and keys have to get a word in.
_SECONDS_BETWEEN_BREATHS = 0.003
_SECONDS_WORTH_A_BELL = 20
_FUTILE = "Nobody was asked, since by now it cannot succeed: the file or the mode has changed."
_DOING = {
    "text": "Writing",
    "reasoning": "Thinking",
    "tool_input": "Writing a call",
    "tool_call": "Running",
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
        self._is_conversing = False
        self._unsent: list[str] = []
        """Steering words that the store has not taken: it does so only while a turn runs."""
        self._steering = asyncio.Lock()

    def send(self, draft: Draft) -> None:
        self._enqueue(Job(draft, partial(self._send, draft)))

    def resume(self) -> None:
        self.do("/retry", partial(self._converse, None))

    def compact(self, instructions: str) -> None:
        self.do(f"/compact {instructions}", partial(self._compact, instructions))

    def do(self, typed: str, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Once no turn runs."""
        self._enqueue(Job(Draft(typed.strip()), run))

    def steer(self, draft: Draft) -> None:
        """Only words can steer. With a file, or with no turn to steer, it is a prompt."""
        if not self._is_conversing or draft.extras.files or draft.mentioned:
            self.send(draft)
            return
        self._app.steering.append(draft.prompt)
        self._unsent.append(draft.prompt)
        self._app.show_tray()
        self._app.attempt(self._hand_over)

    def stop(self) -> None:
        """Cancel the job in hand. Those behind it go back to the composer."""
        if self._running and not self._running.cancelling():
            self._running.cancel()
        self._give_back()

    async def halt(self) -> None:
        self.stop()
        await self.idle.wait()

    async def take_back_steering(self) -> None:
        """Words that never reached the model go to the composer, and leave the store."""
        app = self._app
        async with self._steering:
            words, self._unsent = [*await app.session.atake_undelivered(), *self._unsent], []
        app.steering.clear()
        if words:
            app.composer.give_back("\n\n".join(words))
        app.show_tray()

    def _enqueue(self, job: Job) -> None:
        self._app.queue.append(job)
        if self.idle.is_set():
            self.idle.clear()
            self._app.attempt(self._work)
        else:
            self._app.show_tray()

    async def _work(self) -> None:
        app, began = self._app, monotonic()
        app.composer.set_busy(True)
        app.show_title("working")
        try:
            while self._app.queue:
                job = self._app.queue.popleft()
                app.show_tray()
                app.transcript.follow()
                app.activity.begin("Working")
                await self._perform(job)
                app.activity.end()
                app.attempt(app.show_status, only_one_of="status")
            app.composer.set_busy(False)
            app.show_title("")
            if not app.app_focus or monotonic() - began > _SECONDS_WORTH_A_BELL:
                app.bell()
        finally:
            self._running = None
            self.idle.set()

    async def _perform(self, job: Job) -> None:
        app, self._unanswered, unanswered = self._app, None, None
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
            self._give_back()
            unanswered = self._unanswered
        if app.steering:
            await self.take_back_steering()
        if unanswered:
            self._give_back(unanswered)

    def _give_back(self, first: Draft | None = None) -> None:
        drafts = [*([first] if first else []), *(job.draft for job in self._app.queue)]
        self._app.queue.clear()
        for draft in reversed(drafts):
            self._app.composer.give_back(draft.text)
            self._app.extras = draft.extras + self._app.extras
        self._app.show_tray()

    async def _send(self, draft: Draft) -> None:
        app, self._unanswered, typed = self._app, draft, draft.text
        if draft.extras.replaces is not None:
            if (said := await undo.rewind(app, draft.extras.replaces)) is None:
                raise ConfigError("Nothing was replaced.")
            draft.extras.replaces = None
            await self._backlog.show()
            app.show(*said)
        await self._user_shell.idle()  # What a command typed before it prints goes with it.
        draft.extras.outputs += app.extras.outputs
        app.extras.outputs = []
        app.show_tray()
        attachments = await asyncio.to_thread(draft.attachments)
        if app.workspace:
            draft = replace(draft, text=await asyncio.to_thread(app.workspace.expand, draft.text))
        app.remember_session()
        names = list(map(file_name, attachments))
        app.transcript.add(Prompt(typed, [*names, *(f"!{c}" for c, _ in draft.extras.outputs)]))
        await self._converse(draft.prompt, attachments=attachments)

    async def _converse(self, prompt: str | None, **options: Any) -> None:
        app = self._app
        writer = Writer(app.transcript.add, app.open_calls)
        if prompt is not None:
            writer.give_up_calls()
        self._is_conversing = True
        try:
            while True:
                writer.wait_for(())
                app.activity.doing = "Running" if app.open_calls else "Working"
                if await self._stream(writer, prompt, options) != "approval":
                    break
                if not await self._settle_approvals(writer):
                    break
                prompt, options = None, {}
            async with self._steering:
                self._is_conversing = False
            if self._unsent:  # They came too late for this turn, so they begin the next.
                del app.steering[-len(self._unsent) :]
                late, self._unsent = Draft("\n\n".join(self._unsent)), []
                app.queue.appendleft(Job(late, partial(self._send, late)))
        finally:
            self._is_conversing = False
            writer.end()
            app.transcript.changed()

    async def _settle_approvals(self, writer: Writer) -> bool:
        """One question at a time, since each edit changes what the next one's diff would be.

        False if the user has said something else instead.
        """
        app, approvals = self._app, self._approvals
        waiting = [c for c in await app.session.apending() if c.waits_for == "approval"]
        writer.wait_for([call.call_id for call in waiting])
        app.transcript.changed()
        for at, call in enumerate(waiting):
            if (review := await approvals.review(call)).is_allowed:
                await app.session.adecide(call.call_id, True)
                continue
            if at:
                break
            if review.is_futile:  # Not its own words, which may quote a secret in the file.
                await app.session.adecide(call.call_id, False, _FUTILE)
                continue
            app.activity.doing = "Waiting for you"
            await approvals.typing_pause()
            if self._unsent:
                return False
            if not await approvals.ask(call, review, writer.reason):
                self._give_back()
                raise ProviderRequestCancelled(STOPPED)
        return True

    async def _hand_over(self) -> None:
        async with self._steering:
            while self._unsent and await self._app.session.asteer(self._unsent[0]):
                del self._unsent[0]

    def _show_steering(self, text: str, writer: Writer) -> None:
        del self._app.steering[:1]  # By place, since what is stored may be redacted.
        writer.add(Prompt(text))
        self._app.show_tray()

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
        if event.type == "notice" and event.kind == "steering":
            self._show_steering(event.details["text"], writer)
            return
        if self._unsent and event.type in ("round_start", "tool_call", "tool_result", "progress"):
            app.attempt(self._hand_over)
        if event.type in ("tool_call", "done"):
            self._unanswered = None  # A reply is stored, so the prompt stays whatever comes next.
        if event.type == "tool_call":
            app.attempt(app.show_status, only_one_of="status")
        writer.event(event)
        is_one_of_several = event.type == "tool_result" and app.open_calls
        if not is_one_of_several:
            app.activity.doing = _DOING.get(event.type, app.activity.doing)
        app.transcript.changed()

    async def _compact(self, instructions: str) -> None:
        app = self._app
        app.activity.doing = "Compacting"
        if (summary := await app.session.acompact(instructions=instructions or None)) is None:
            app.say("There is too little to compact.")
            return
        app.say("From here on, the model sees this summary in place of the older turns.")
        shown = Call("Summary")
        shown.finish(summary)
        app.transcript.add(shown)
