"""Noticing that an endpoint cut the prompt to fit its window, and did not say so."""

import time
from contextlib import suppress

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.endpoints.profiles import Profile
from turnkeep.core.errors import ProviderError
from turnkeep.core.overflow import loaded_window, was_cut
from turnkeep.core.plugins import RequestState
from turnkeep.util.jsonio import Json

_ASK_SECONDS = 2.0
_TRUSTED_SECONDS = 10.0
# Below this a request is mostly template, and says little about how text turns into tokens.
_TELLING_BYTES = 1000
_USUAL_TOKENS_PER_BYTE = 0.25


class Windows:
    def __init__(self) -> None:
        self._learned: dict[tuple[str, str], tuple[float, int]] = {}

    async def check(self, state: RequestState, profile: Profile, request_bytes: int) -> None:
        """Raise if the reply is to a prompt that the model did not see whole."""
        tokens = (state["raw_usage"] or {}).get("input_tokens")
        window = state["config"]["context_window"] or await self._learn(state, profile)
        if not isinstance(tokens, int) or not window:
            return
        meta = state["accumulator"]["_metadata"]
        meta |= {"context_window": window, "request_bytes": request_bytes}
        previous = state["history"].reply
        comparable = previous and previous.meta["origin"] == meta["origin"]
        expected = _expected(dict(previous.meta), request_bytes) if previous and comparable else 0
        if was_cut(tokens, expected, window):
            raise ProviderError(
                f"The prompt is too long: the server cut it to fit its window of {window:,} "
                "tokens, so the reply is void. Send less, or raise OLLAMA_CONTEXT_LENGTH.",
                category="too_long",
            )

    async def _learn(self, state: RequestState, profile: Profile) -> int | None:
        """The window is chosen when a model is loaded, so it can be asked only after a request."""
        from anthropic_plugins.transport import calls

        endpoint, model = Endpoint.of(state["config"]), state["model"]["id"]
        learned_at, window = self._learned.get((endpoint.base_url, model), (0.0, 0))
        if not window or time.monotonic() - learned_at > _TRUSTED_SECONDS:
            with suppress(ProviderError, ValueError):
                loaded = await calls.request_json(endpoint, profile.window_path or "", _ASK_SECONDS)
                if told := loaded_window(loaded, model, profile.default_tag):
                    window = told
                    self._learned[endpoint.base_url, model] = time.monotonic(), window
        return window or None


def _expected(previous: Json, request_bytes: int) -> float:
    if "request_bytes" not in previous or request_bytes < previous["request_bytes"]:
        return 0
    tokens, size = previous["raw_usage"]["input_tokens"], previous["request_bytes"]
    per_byte = min(1.0, tokens / size) if size > _TELLING_BYTES else _USUAL_TOKENS_PER_BYTE
    return float(tokens + (request_bytes - size) * per_byte)
