"""Turning a turn's events, or stored messages, into blocks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from turnkeep import Event, Message
from turnkeep.app.transcript.blocks import (
    Block,
    Listing,
    Notice,
    Prompt,
    Prose,
    Reasoning,
)
from turnkeep.app.transcript.calls import Call, State, Task, row_for
from turnkeep.app.transcript.syntax import find_cut
from turnkeep.app.wording import DISCARDED
from turnkeep.core.messages import as_text

_CHARACTERS_BETWEEN_CUTS = 400
_SHORT_OF_AN_ANSWER = {
    "max_tokens": "The reply was cut off at its limit. Raise the limit in /settings.",
    "context_window": "The reply was cut off: the model's window is full. Try /compact.",
    "refusal": "The model declined to answer.",
    "other": "The model stopped early, for a reason of its own.",
}
_OF_A_REPLY = ("text", "reasoning", "tool_input", "tool_call")
_ROUTINE = ("setup", "server_tool", "compaction", "cache")
STOPPED = "Stopped."


class Writer:
    def __init__(self, add: Callable[[Block], None], calls: dict[str, Call] | None = None) -> None:
        """`calls` has the rows that have no result yet, which may be those of an earlier writer."""
        self._add = add
        self._last: Block | None = None
        self._uncut = 0
        self._calls = {} if calls is None else calls
        self._children: dict[str, Writer] = {}
        self.reason: Block | None = None
        """The end of what the model said before its latest calls."""
        self._round: list[Block] = []
        self._is_round_over = False

    def add(self, block: Block) -> None:
        if type(block) is type(self._last) and isinstance(block, Call | Notice):
            block.has_gap = False
        if isinstance(block, Prose) and not block.under:
            self.reason = block
        self._move_on(block)
        self._round.append(block)
        self._add(block)

    def event(self, event: Event) -> None:
        if self._is_round_over and event.type in _OF_A_REPLY:
            self._round, self._is_round_over, self.reason = [], False, None
        if event.type == "text":
            self._write(event.text, is_reasoning=False)
        elif event.type == "reasoning":
            self._write(event.text, is_reasoning=True)
        elif event.type == "tool_input":
            call = self._call(event.call_id, event.name)
            call.received += len(event.text)
            call.changed()
        elif event.type == "tool_call":
            self._complete_call(event.call_id, event.name, event.input)
        elif event.type == "tool_result":
            self._call(event.call_id, event.name).arguments = event.input
            state = _state(event.is_error, event.denied)
            self._finish_call(event.call_id, event.name, event.content, state)
            self._is_round_over = True
        else:
            self._other_event(event)

    def _other_event(self, event: Event) -> None:
        if event.type == "progress":
            self._progress(event.call_id, event.data)
        elif event.type == "subagent":
            self._child_event(event.call_id, event.event)
        elif event.type == "discard":
            self._discard()
        elif event.type == "notice":
            self.add(Notice(event.text, "muted" if event.kind in _ROUTINE else "warning"))
        elif event.type == "done":
            replies = [m for m in event.reply.messages if m["role"] == "assistant"]
            if self._last is None and event.reply.stop_reason == "end_turn":
                self.add(Notice("The model has nothing more to say."))
            self._after_reply(replies[-1]["metadata"] if replies else {})

    def messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            role, content, metadata = message["role"], message["content"], message["metadata"]
            if role == "assistant":
                self._write(metadata.get("reasoning") or "", is_reasoning=True)
                for made in metadata.get("server_calls", ()):
                    self._add_server_call(made)
                self._write(as_text(content), is_reasoning=False)
                for call in metadata.get("tool_calls", ()):
                    self._complete_call(call["id"], call["name"], call["input"])
                self._after_reply(metadata)
            elif role == "tool":
                name = metadata.get("name") or "tool"
                state = _state(metadata["is_error"], metadata.get("denied", False))
                self._finish_call(metadata["tool_call_id"], name, content, state)
            elif is_prompt(message):
                self.add(Prompt(as_text(content), attachment_names(message)))
            elif metadata.get("steering"):
                self.add(Prompt(as_text(content)))
            else:
                self.add(Notice(as_text(content)))

    def end(self) -> None:
        """The turn is over: no call may look as if it were still running."""
        if not any(call.state == "waiting" for call in self._calls.values()):
            self.give_up_calls()
        self._move_on(None)

    def give_up_calls(self) -> None:
        for call in self._calls.values():
            call.become("stopped")
        for child in self._children.values():
            child.give_up_calls()
        self._calls.clear()

    def wait_for(self, call_ids: Collection[str]) -> None:
        """These wait for approval, and no others. A sub-agent waits when one of its calls does."""
        of_a_child = any(each not in self._calls for each in call_ids)
        for call_id, call in self._calls.items():
            waits = call_id in call_ids or (of_a_child and isinstance(call, Task))
            call.become("waiting" if waits else "running")

    def _progress(self, call_id: str, data: Any) -> None:
        if isinstance(data, Mapping) and (call := self._calls.get(call_id)):
            call.progress(data)
            call.changed()
            if loaded := data.get("instructions"):
                self.add(Notice(f"Loaded {loaded}."))

    def _child_event(self, call_id: str, event: Event) -> None:
        if isinstance(task := self._calls.get(call_id), Task):
            if call_id not in self._children:
                self._children[call_id] = Writer(task.blocks.append)
            self._children[call_id].event(event)
            task.changed()

    def _discard(self) -> None:
        """Notices stay, and so does a call that ran."""
        for block in self._round:
            is_unrun = isinstance(block, Call) and block.result is None
            block.is_void = is_unrun or isinstance(block, Prose | Reasoning)
        self._calls.clear()
        self.add(Notice(DISCARDED))
        self._round = []

    def _after_reply(self, metadata: Mapping[str, Any]) -> None:
        cited = {c.get("url") or c.get("title"): c for c in metadata.get("citations") or ()}
        if sources := [
            " ".join(filter(None, (each.get("title"), each.get("url")))) for each in cited.values()
        ]:
            self.add(Listing("Sources", [(str(n), each) for n, each in enumerate(sources, 1)]))
        reason = metadata.get("stop_reason", "")
        if reason == "cancelled":
            self.add(Notice(STOPPED))
        elif error := metadata.get("error"):
            self.add(Notice(error["message"], "bad"))
        elif words := _SHORT_OF_AN_ANSWER.get(reason):
            self.add(Notice(words, "warning"))
        elif not metadata.get("tool_calls") and not metadata.get("continues"):
            self._move_on(None)

    def _move_on(self, block: Block | None) -> None:
        last, self._last = self._last, block
        above = block.under if isinstance(block, Prose) else None
        if isinstance(last, Prose) and last.under and last.under is not above:
            last.under.latest = None
            last.under.changed()

    def _write(self, text: str, *, is_reasoning: bool) -> None:
        # A slice at a time, so that a whole reply costs no more than the same one streamed.
        for at in range(0, len(text), _CHARACTERS_BETWEEN_CUTS):
            piece = self._open_piece(is_reasoning)
            added = text[at : at + _CHARACTERS_BETWEEN_CUTS].replace("\r", "")
            piece.source += added
            piece.changed()
            if piece.under:
                piece.under.latest = piece.source[-200:]
                piece.under.changed()
            self._uncut += len(added)
            if self._uncut >= _CHARACTERS_BETWEEN_CUTS:
                self._cut(piece)

    def _open_piece(self, is_reasoning: bool) -> Prose:
        last = self._last
        if isinstance(last, Prose) and bool(last.under) == is_reasoning:
            return last
        piece = Prose(under=Reasoning() if is_reasoning else None)
        if piece.under:
            piece.has_gap = False
            self.add(piece.under)
        self.add(piece)
        return piece

    def _cut(self, piece: Prose) -> None:
        self._uncut = 0
        while cut := find_cut(piece.source):
            piece.source = cut.head
            piece = Prose(cut.rest, piece.under)
            piece.has_gap, piece.reopens_code = not cut.is_inside, cut.reopens_code
            self.add(piece)

    def _add_server_call(self, call: Mapping[str, Any]) -> None:
        if call.get("name"):
            self.add(shown := Call(call["name"], call["input"]))
            found = "\n".join(source["url"] for source in call.get("sources", ()))
            shown.finish(str(call.get("error") or found), _state(bool(call.get("is_error"))))

    def _call(self, call_id: str, name: str) -> Call:
        if call_id not in self._calls:
            self._calls[call_id] = row_for(name)
            self.add(self._calls[call_id])
        return self._calls[call_id]

    def _complete_call(self, call_id: str, name: str, arguments: Mapping[str, Any]) -> None:
        if call_id not in self._calls:  # A repeated id is changed when the reply is stored.
            unfinished = (k for k, c in self._calls.items() if c.received and c.name == name)
            if (streamed_id := next(unfinished, None)) is not None:
                self._calls[call_id] = self._calls.pop(streamed_id)
        call = self._call(call_id, name)
        call.arguments, call.received = arguments, 0
        call.changed()

    def _finish_call(self, call_id: str, name: str, content: Any, state: State) -> None:
        self._call(call_id, name).finish(content, state)
        del self._calls[call_id]
        self._children.pop(call_id, None)


def _state(is_error: bool, is_denied: bool = False) -> State:
    return "denied" if is_denied else "failed" if is_error else "done"


def is_prompt(message: Message) -> bool:
    """Whether the message begins a turn."""
    metadata = message["metadata"]
    return message["role"] == "user" and not (metadata.get("nudge") or metadata.get("steering"))


def attachment_names(message: Message) -> list[str]:
    return [each.get("name") or each["type"] for each in message["metadata"].get("attachments", ())]
