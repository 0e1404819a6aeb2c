"""Reasoning that an upstream leaves in its text, between tags at the very start."""

from collections.abc import Callable

_TAGS = {"<think>": "</think>", "<thought>": "</thought>", "[THINK]": "[/THINK]"}
_MAX_LEADING_BLANKS = 64


class ThinkTags:
    """Sorts pieces into thinking and text. What may be the start of a tag waits for the next."""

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
        if closing:
            self.is_over = True
        elif (cut := thought.rfind(self._closing[0])) >= 0 and self._closing.startswith(
            thought[cut:]
        ):
            thought, self._held = thought[:cut], thought[cut:]
        self._write("thinking", thought)
        self._write("text", rest.lstrip("\n"))

    def flush(self) -> None:
        held, self._held = self._held, ""
        self._write("thinking" if self._closing else "text", held)
