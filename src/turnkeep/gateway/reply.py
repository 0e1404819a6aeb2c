"""An upstream's chunks as content blocks, one open at a time. No I/O.

The blocks are always ones that the gateway takes back, so no text follows a call. A call that
arrives whole has no progress to show, and waits for the end in case more text comes. A call that
arrives in pieces is shown at once, and text after that is a failure.
"""

from turnkeep.core.jsonio import Json, clean_text
from turnkeep.core.overflow import was_cut
from turnkeep.gateway import call_ids
from turnkeep.gateway.calls import Call, Calls
from turnkeep.gateway.chunks import CallPiece, Choice, Chunk, Delta, Usage
from turnkeep.gateway.errors import too_long, upstream_fault
from turnkeep.gateway.output import Output
from turnkeep.gateway.request import Request

_STOP_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "end_turn"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_use"),
    **dict.fromkeys(("length", "max_tokens"), "max_tokens"),
    "model_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_EMPTY_BLOCKS = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


class Reply:
    def __init__(self, request: Request, output: Output) -> None:
        self._request = request
        self._output = output
        self._open: str | None = None
        self._half_character = ""
        self._calls = Calls()
        self._closed_calls = 0
        self._shows_calls = False
        self._late_thinking: list[str] = []
        self._is_refusal = False
        self._last: Choice | None = None
        self._usage = Usage()

    def feed(self, chunk: Chunk) -> None:
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            self._on_delta(delta, is_whole=choice.delta is None)
        # An upstream that has said "length" is not believed if it says "stop" afterwards.
        if choice.finish_reason and (self._last is None or self._last.finish_reason == "stop"):
            self._last = choice

    def finish(self) -> Json:
        """Ends the output, and returns the usage. Raises unless the reply came to an end."""
        if self._last is None:
            raise upstream_fault("ended its reply without a finish reason")
        reason = _STOP_REASONS.get(self._last.finish_reason or "")
        if reason is None:
            raise upstream_fault("ended its reply with a finish reason that is not a success")
        usage = self._checked_usage()
        if self._is_refusal:
            reason = "refusal"
        is_cut = reason not in ("end_turn", "tool_use")
        if self._calls.all and not is_cut:
            reason = "tool_use"
        elif reason == "tool_use":
            raise upstream_fault("announced a tool call and sent none")

        self._finish_calls(is_cut)
        self._shows_calls = False
        for thought in self._late_thinking:
            self._write("thinking", thought)
        self._close()
        met = self._last.stop_reason
        if reason == "end_turn" and met in self._request.chat.get("stop", ()):
            self._output.finish("stop_sequence", met, usage)
        else:
            self._output.finish(reason, None, usage)
        return usage

    def _on_delta(self, delta: Delta, is_whole: bool) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._write("thinking", thought)
        if delta.content:
            self._write("text", delta.content)
        if delta.refusal:
            self._is_refusal = True
            self._write("text", delta.refusal)
        for piece in delta.tool_calls or ():
            self._on_call_piece(piece, is_whole)

    def _write(self, kind: str, text: str) -> None:
        if self._open != kind:
            if self._shows_calls:
                return self._write_late(kind, text)
            self._close()
            self._open = kind
            self._output.open(_EMPTY_BLOCKS[kind])
        if self._half_character or not text.isascii():
            # A surrogate pair may be cut between two chunks.
            text, self._half_character = self._half_character + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half_character = text[:-1], text[-1]
            text = clean_text(text)
        return self._output.write(text)

    def _write_late(self, kind: str, text: str) -> None:
        if kind == "thinking":
            self._late_thinking.append(text)
        elif not text.isspace():  # Blank lines are what a template puts between two calls.
            raise upstream_fault(
                "wrote text after a tool call that was already being streamed",
                "That order could not be sent back. Try again, or without streaming.",
            )

    def _close(self) -> None:
        if self._half_character:
            self._output.write(clean_text(self._half_character))
            self._half_character = ""
        if self._open:
            self._output.close()
            self._open = None

    def _on_call_piece(self, piece: CallPiece, is_whole: bool) -> None:
        if self._request.chat.get("tool_choice") == "none":
            raise upstream_fault(
                "called a tool although tool_choice is none", "Leave out `tools` instead."
            )
        call = self._calls.add(piece, is_whole=is_whole)
        can_show = self._request.is_streamed and call.name and not call.is_closed
        if not (can_show and call.is_due() and call.is_under_way()):
            return
        # Pieces of several calls may alternate. Each waits until those before it are whole.
        while (first := self._calls.all[self._closed_calls]) is not call:
            if not first.name or not first.is_whole():
                return
            self._send_call(first)
        self._show_call(call)

    def _show_call(self, call: Call) -> None:
        if not call.is_announced:
            self._close()
            call.is_announced = self._shows_calls = True
            call_id = call_ids.for_client(call.id, self._request.call_ids)
            name = clean_text(call.name)
            self._output.open({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            self._open = "tool_use"
        self._output.write(call.take_progress())

    def _send_call(self, call: Call) -> None:
        self._show_call(call)
        self._close()
        call.is_closed = True
        self._closed_calls += 1

    def _finish_calls(self, is_cut: bool) -> None:
        for call in self._calls.all:
            if not is_cut and not call.arguments().strip():
                call.add("{}")
            if call.name and call.is_whole():
                if not call.is_closed:
                    self._send_call(call)
            elif not is_cut:
                raise upstream_fault(
                    "made a tool call without a name, or whose arguments are not a JSON object",
                    "Try again.",
                )

    def _checked_usage(self) -> Json:
        usage, window = self._usage, self._request.route.context_window
        prompt = usage.prompt_tokens or 0
        if window and was_cut(prompt, 0, window):
            raise too_long(f"the upstream cut it to the model's window of {window} tokens.")
        counts = {"input_tokens": prompt, "output_tokens": usage.completion_tokens or 0}
        details = usage.prompt_tokens_details
        cached = details.cached_tokens if details else usage.prompt_cache_hit_tokens
        if cached is not None:
            counts |= {"input_tokens": max(0, prompt - cached), "cache_read_input_tokens": cached}
        return counts
