"""The arguments of a call, while they arrive."""

from contextlib import suppress

from turnkeep.util.jsonio import Json, clean_text

# Up to this length a preview is always exact. Past it, it is renewed once the text has grown by
# an eighth, which keeps a reader that looks at every delta linear.
_EXACT_PREVIEW = 2048


class Preview:
    """A call's arguments as they arrive. Called with a length, it parses that much of them."""

    def __init__(self, call_id: str | None, name: str | None) -> None:
        self.call_id = clean_text(call_id or "")
        self.name = clean_text(name or "")
        self.pieces: list[str] = []
        self.length = self._parsed_length = 0
        self._parsed: Json = {}

    def __call__(self, length: int) -> Json:
        import jiter

        if length <= _EXACT_PREVIEW or length > self._parsed_length * 9 // 8:
            self._parsed_length = length
            with suppress(ValueError):
                text = "".join(self.pieces[:length])[:length].encode()  # No piece is empty.
                parsed = jiter.from_json(text, partial_mode="trailing-strings")
                if isinstance(parsed, dict):
                    self._parsed = parsed
        return self._parsed
