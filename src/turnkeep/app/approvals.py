"""Asking whether a tool call may run. The question takes the place of the composer."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, ClassVar, Literal

from textual import events
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from turnkeep import ToolCall, printable
from turnkeep.app.dialogs import Question
from turnkeep.app.transcript import diffs
from turnkeep.app.transcript.blocks import Block, Code
from turnkeep.app.transcript.look import one_line
from turnkeep.app.transcript.view import Transcript
from turnkeep.app.window import Window

if TYPE_CHECKING:
    from turnkeep.toolsets import Review

Answer = Literal["once", "session", "deny", "always", "stop"]

# A key that was meant for the composer must never answer: the question waits for a pause in the
# typing, and is deaf for a moment after it opens.
PAUSE_SECONDS = 0.8
DEAF_SECONDS = 0.4
_LINES_IN_A_BLOCK = 40
_ROWS_AROUND = 4  # Its border, the controls and the status row.
_ROWS_OF_CONVERSATION = 7


class Approval(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(at + 1), f"choose({at})", show=False) for at in range(4)),
        Binding("escape,ctrl+c", "stop", show=False),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
        Binding("tab", "page(0)", show=False),
    ]

    def __init__(self, review: "Review", conversation: Transcript, *, can_save: bool) -> None:
        offer = review.offer.replace("\n", " ")
        self._labels: dict[Answer, str] = {"once": "Allow once"}
        if review.rules:
            self._labels["session"] = f"Allow {offer} for the rest of this session"
        self._labels["deny"] = "Deny, and say why"
        if review.rules and can_save:
            self._labels["always"] = f"Always allow {offer} in this project"
        labels = enumerate(map(printable, self._labels.values()), 1)
        self._options = OptionList(*(Content(f"{n}  {each}") for n, each in labels), compact=True)
        self._preview = Transcript(_blocks_of(review), follow=False)
        self._reason = Static(Content(printable(review.reason)), classes="reason")
        self._reason.display = bool(review.reason)
        super().__init__(self._reason, self._preview, self._options)
        self.border_title = Content(f"{one_line(review.title)}?")
        self.border_subtitle = f"Enter or 1-{len(self._labels)} choose · Esc stop the turn"
        self.answer = asyncio.get_running_loop().create_future()
        self._conversation = conversation
        self._opened = monotonic()

    def on_mount(self) -> None:
        self._options.focus()

    def on_resize(self) -> None:
        """As much of the call as leaves room for the reason that the model gave."""
        taken = _ROWS_AROUND + self._reason.size.height + self._options.size.height + 1
        room = max(self.app.size.height - taken - _ROWS_OF_CONVERSATION, 3)
        wanted = sum(len(each.lines(self._preview.look)) for each in self._preview.blocks[:room])
        self._preview.styles.height = min(wanted, room)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_choose(event.option_index)

    def on_transcript_reached_top(self, event: events.Event) -> None:
        event.stop()

    def action_choose(self, at: int) -> None:
        if at < len(self._labels) and monotonic() - self._opened >= DEAF_SECONDS:
            self.settle(list(self._labels)[at])

    def action_stop(self) -> None:
        self.settle("stop")

    def action_page(self, direction: int) -> None:
        """The call, if there is more of it, and otherwise the conversation."""
        (self._preview if self._preview.can_scroll else self._conversation).page(direction)

    def settle(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)


class Approvals:
    def __init__(self, app: Window) -> None:
        self._app = app
        self._asking: tuple[ToolCall, Approval] | None = None

    async def review(self, call: ToolCall) -> "Review":
        from turnkeep.toolsets import Review

        if workspace := self._app.workspace:
            return await asyncio.to_thread(workspace.review, call)
        return await asyncio.to_thread(Review.of, call, self._app.permissions)

    async def reconsider(self) -> None:
        """After a change of mode, the call in question may need no answer."""
        if (asking := self._asking) and (await self.review(asking[0])).is_allowed:
            asking[1].settle("once")

    async def typing_pause(self) -> None:
        app = self._app
        while monotonic() - app.composer.last_typed < PAUSE_SECONDS or len(app.screen_stack) > 1:
            await asyncio.sleep(0.1)

    async def ask(self, call: ToolCall, review: "Review", reason: Block | None) -> bool:
        """Store the user's decision. False if they stopped the turn instead."""
        app, why_not = self._app, None
        while (answer := await self._answer(call, review, reason)) == "deny":
            question = Question(f"Deny {call.name}", "Tell the model why, or what to do instead.")
            if (why_not := await app.push_screen_wait(question)) is not None:
                break  # Escape goes back to the question.
        if answer == "stop":
            return False
        if answer in ("session", "always"):
            await asyncio.to_thread(app.permissions.allow, *review.rules, save=answer == "always")
        await app.session.adecide(call.call_id, answer != "deny", why_not or None)
        return True

    async def _answer(self, call: ToolCall, review: "Review", reason: Block | None) -> Answer:
        app = self._app
        panel = Approval(review, app.transcript, can_save=app.workspace is not None)
        self._asking = call, panel
        app.composer.completions.offer()
        app.composer.display = False
        app.transcript.keep_in_view(reason)
        app.show_title("needs you")
        app.bell()
        try:
            await app.composer.screen.mount(panel, before=app.composer)
            answer: Answer = await panel.answer
            return answer
        finally:
            self._asking = None
            if app.is_running and app.composer.is_attached:
                panel.display, app.composer.display = False, True
                app.composer.focus()
                panel.remove()
                app.transcript.keep_in_view(None)
                app.show_title("working")


def _blocks_of(review: "Review") -> list[Block]:
    if review.language == "diff" and (rows := diffs.rows_of(review.text)):
        return diffs.diff_blocks(rows)
    lines = review.text.rstrip("\n").split("\n")
    starts = range(0, len(lines), _LINES_IN_A_BLOCK)
    pieces = ("\n".join(lines[at : at + _LINES_IN_A_BLOCK]) + "\n" for at in starts)
    return [Code(piece, review.language) for piece in pieces]
