"""An upstream's chunks as content blocks, one open at a time. No I/O.

The blocks are always ones that the gateway takes back. A call that arrives whole has no progress
to show, and waits for the end in case more text comes. A call that arrives in pieces is shown at
once. Text or thinking after that is a failure, or with --tolerate follows the calls.
"""

import time
from collections.abc import Callable

from turnkeep.gateway import call_ids
from turnkeep.gateway.call_ids import Carried
from turnkeep.gateway.calls import Call, Calls
from turnkeep.gateway.chunks import CallPiece, Choice, Chunk, Delta, Part, Usage
from turnkeep.gateway.errors import upstream_fault
from turnkeep.gateway.estimates import Size
from turnkeep.gateway.output import Events, Whole
from turnkeep.gateway.request import Request
from turnkeep.util.jsonio import Json, clean_text

_TAGS = {"<think>": "</think>", "<thought>": "</thought>", "[THINK]": "[/THINK]"}
_MAX_LEADING_BLANKS = 64
_STOP_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "end_turn"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_use"),
    **dict.fromkeys(("length", "max_tokens"), "max_tokens"),
    "model_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_OUT_OF_CAPACITY = "insufficient_system_resource"  # DeepSeek
_EMPTY_BLOCKS = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


class ThinkTags:
    """Finds reasoning between tags at the start of the text. What may begin a tag is held back."""

    def __init__(self, write: Callable[[str, str], None]) -> None:
        self.is_over = False
        self._write = write
        self._held = ""
        self._closing = ""

    def feed(self, piece: str, *, is_thought: bool = False) -> None:
        """`is_thought` is Gemini's own mark, which comes with or without tags."""
        text, self._held = self._held + piece, ""
        if not self._closing:
            start = text.lstrip()
            if tag := next(filter(start.startswith, _TAGS), None):
                self._closing, text = _TAGS[tag], start.removeprefix(tag)
            elif len(text) < _MAX_LEADING_BLANKS and any(tag.startswith(start) for tag in _TAGS):
                self._held = text
                return
            else:
                self.is_over = not is_thought
                self._write("thinking" if is_thought else "text", text)
                return
        thought, closing, rest = text.partition(self._closing)
        cut = thought.rfind(self._closing[0])
        if closing:
            self.is_over = True
        elif cut >= 0 and self._closing.startswith(thought[cut:]):
            thought, self._held = thought[:cut], thought[cut:]
        self._write("thinking", thought)
        self._write("text", rest.lstrip("\n"))

    def flush(self) -> None:
        held, self._held = self._held, ""
        self._write("thinking" if self._closing else "text", held)


class Reply:
    def __init__(self, request: Request, output: Events | Whole) -> None:
        self.first_token_at: float | None = None
        self._request = request
        self._output = output
        self._open: str | None = None
        self._half_character = ""
        self._calls = Calls()
        self._closed_calls = 0
        self._shows_calls = False
        self._late: list[tuple[str, str]] = []
        self._tags = ThinkTags(self._write) if request.policy.tolerate else None
        self._details: list[Json] = []
        self._detailed_thoughts: list[str] = []
        self._characters = 0
        self._is_refusal = False
        self._last: Choice | None = None
        self._usage = Usage()

    @property
    def prompt_tokens(self) -> int:
        """As the upstream counted them, or 0."""
        return self._usage.prompt_tokens or 0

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

    def check_ended(self) -> str:
        """The stop reason. Raises unless the reply came to an end."""
        if self._last is None:
            raise upstream_fault("ended its reply without a finish reason")
        # Gemini adds a cause after a colon.
        said = (self._last.finish_reason or "").partition(":")[0].lower()
        if said == _OUT_OF_CAPACITY:
            raise upstream_fault("ran out of capacity", "Try again.", status=529)
        if said not in _STOP_REASONS:
            raise upstream_fault("ended its reply with a finish reason that is not a success")
        return "refusal" if self._is_refusal else _STOP_REASONS[said]

    def finish(self, estimated_prompt_tokens: int) -> Json:
        """Ends the output, and returns the usage."""
        reason = self.check_ended()
        is_cut = reason not in ("end_turn", "tool_use")
        if self._calls.all and not is_cut:
            reason = "tool_use"
        elif reason == "tool_use":
            raise upstream_fault("announced a tool call and sent none")

        self._end_tags()
        self._finish_calls(is_cut)
        self._shows_calls = False
        for kind, text in self._late:
            self._write(kind, text)
        self._close()
        if self._request.policy.tolerate:
            self._send_late_state()
        usage = self._counts(estimated_prompt_tokens)
        last = self._last or Choice()
        met = last.stop_reason or last.matched_stop
        if reason == "end_turn" and met in self._request.chat.get("stop", ()):
            self._output.finish("stop_sequence", met, usage)
        else:
            self._output.finish(reason, None, usage)
        return usage

    def _on_delta(self, delta: Delta, is_whole: bool) -> None:
        thought = delta.reasoning_content or delta.reasoning
        if details := delta.reasoning_details:
            thought = thought or "".join(map(call_ids.detail_text, details))
            self._details += details
            self._detailed_thoughts.append(thought)
        if thought:
            self._write("thinking", thought)
        if isinstance(delta.content, list):
            self._on_parts(delta.content, "text")
        elif delta.content and self._tags and not self._tags.is_over:
            self._tags.feed(delta.content, is_thought=_is_thought(delta))
        elif delta.content:
            self._write("text", delta.content)
        if delta.refusal:
            self._is_refusal = True
            self._write("text", delta.refusal)
        for piece in delta.tool_calls or ():
            self._on_call_piece(piece, is_whole)

    def _on_parts(self, parts: list[Part], kind: str) -> None:
        for part in parts:
            if isinstance(part.thinking, list):
                self._on_parts(part.thinking, "thinking")
            else:
                self._write("thinking", part.thinking or "")
            self._write(kind, part.text or "")

    def _end_tags(self) -> None:
        if tags := self._tags:
            self._tags = None
            tags.flush()

    def _write(self, kind: str, text: str) -> None:
        if not text:
            return None
        if self._open != kind:
            if self._shows_calls:
                return self._write_late(kind, text)
            self._close()
            self._open = kind
            self.first_token_at = self.first_token_at or time.monotonic()
            self._output.open(_EMPTY_BLOCKS[kind])
        if self._half_character or not text.isascii():
            # A surrogate pair may be cut between two chunks.
            text, self._half_character = self._half_character + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half_character = text[:-1], text[-1]
            text = clean_text(text)
        self._characters += len(text)
        return self._output.write(text)

    def _write_late(self, kind: str, text: str) -> None:
        # Blank lines are what a template puts between two calls.
        if text.isspace() and not self._late:
            return
        self._late.append((kind, text))
        if not self._request.policy.tolerate:
            raise upstream_fault(
                f"wrote {kind} after a tool call that was already being streamed",
                "That order could not be sent back. Try again, or use --tolerate.",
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
        self._end_tags()
        self.first_token_at = self.first_token_at or time.monotonic()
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
        if not call.announced:
            self._close()
            self._shows_calls = True
            call.announced = self._carried(call, call.id)
            call_id = call_ids.for_client(call.announced, self._request.call_ids)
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
            if self._request.policy.tolerate and not (is_cut or call.is_closed or call.is_whole()):
                call.mend()
            if call.name and call.is_whole():
                if not call.is_closed:
                    self._send_call(call)
            elif not is_cut:
                raise upstream_fault(
                    "made a tool call without a name, or whose arguments are not a JSON object",
                    "Try again.",
                )

    def _carried(self, call: Call, call_id: str) -> Carried:
        details = None
        if self._details and call is self._calls.all[0]:
            details = call_ids.join_details(self._details, "".join(self._detailed_thoughts))
        return Carried(call_id, call.extra_content, details)

    def _send_late_state(self) -> None:
        for call in self._calls.all:
            if call.announced and (now := self._carried(call, call.announced.id)) != call.announced:
                self._output.open(call_ids.carrier(now))
                self._output.close()

    def _counts(self, estimated_prompt_tokens: int) -> Json:
        usage, prompt = self._usage, self.prompt_tokens
        # Gemini counts thinking in the total alone.
        output = max(
            usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt if prompt else 0
        )
        counts: Json = {"input_tokens": prompt or estimated_prompt_tokens, "output_tokens": output}
        written = self._characters + sum(len(call.arguments()) for call in self._calls.all)
        if written and not output:
            counts |= {"output_tokens": Size(written).likely_tokens or 1, "estimated": True}
        if not prompt:
            return counts | {"estimated": True}
        details = usage.prompt_tokens_details
        cached = details.cached_tokens if details else None
        cache = {
            "cache_read_input_tokens": usage.prompt_cache_hit_tokens if cached is None else cached,
            "cache_creation_input_tokens": (details and details.cache_write_tokens) or None,
        }
        for name, tokens in cache.items():
            if tokens is not None:
                counts |= {"input_tokens": max(0, counts["input_tokens"] - tokens), name: tokens}
        return counts


def _is_thought(delta: Delta) -> bool:
    match delta.extra_content:
        case {"google": {"thought": True}}:
            return True
    return False
