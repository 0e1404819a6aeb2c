"""Sending a prepared request, again if that may help, and taking in its reply."""

import time
from collections.abc import Sequence

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.endpoints.profiles import profile_of, signer_of
from anthropic_plugins.request import build
from anthropic_plugins.request.truncation import Windows
from anthropic_plugins.response import completion
from anthropic_plugins.response.reducer import Observers, Reducer
from anthropic_plugins.transport import sdk_loader
from turnkeep.core.endpoints import retrying
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Emit
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.request import BrokenTry, may_be_billed
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json


class Sender:
    def __init__(self) -> None:
        self._windows = Windows()

    async def send(
        self, state: RequestState, extensions: Sequence[Extension], emit: Emit | None
    ) -> None:
        config = state["config"]
        payload, headers = build.finish(state)
        body = build.encode(state, payload | {"stream": True} if config["streaming"] else payload)
        observers = _observers(state, extensions) if emit else None
        reducer = Reducer()

        def listen(late: Emit) -> None:
            nonlocal emit, observers
            emit, observers = late, _observers(state, extensions)
            reducer.listen(emit, observers)

        state["listen"] = listen

        async def attempt() -> None:
            nonlocal reducer
            reducer = Reducer(emit, observers, state)
            try:
                await self._attempt(state, body, headers, reducer)
            except BaseException as error:
                state["accumulator"]["content"] = completion.partial_content(reducer)
                if reducer.has_started or may_be_billed(error):
                    state["broken"].append(BrokenTry(reducer.usage, reducer.output_size))
                if isinstance(error, ProviderError):
                    error.retryable &= error.status not in profile_of(config).permanent_statuses
                raise

        def may_retry(error: ProviderError) -> bool:
            return not (reducer.has_output or _is_left_to_others(error, state))

        await sdk_loader.load()
        await retrying(attempt, config["max_retries"], may_retry, emit)

    async def _attempt(
        self, state: RequestState, body: bytes, headers: dict[str, str], reducer: Reducer
    ) -> None:
        from anthropic_plugins.transport import calls

        config, meta = state["config"], state["accumulator"]["_metadata"]
        profile, timeout = profile_of(config), state["request"]["timeout"]
        began = time.perf_counter()
        request_id = await calls.post_message(
            Endpoint.of(config), body, headers, timeout, reducer.feed
        )
        state["features"]["seconds"] = time.perf_counter() - began
        try:
            completion.complete(state, reducer, profile)
        except ProviderError as error:
            error.provider_request_id = request_id
            raise
        meta |= provenance(state)
        if request_id:
            meta["provider_request_id"] = request_id
        if profile.window_path:
            await self._windows.check(state, profile, len(body))


def origin(config: Config) -> Json:
    profile = profile_of(config)
    made_by = {"signer": signer_of(config), "profile": profile.name, "model": config["model"]}
    return made_by | {"platform": profile.platform} if profile.platform else made_by


def provenance(state: RequestState) -> Json:
    meta: Json = {"origin": origin(state["config"]) | {"model": state["model"]["id"]}}
    if window := state["model"]["max_input_tokens"]:
        meta["context_window"] = window
    return meta


def _is_left_to_others(error: ProviderError, state: RequestState) -> bool:
    """An extension may have a better answer than waiting, and the host may do the waiting."""
    features = state["features"]
    is_paced = features.get("paced") and error.category == "rate_limit"
    return bool(is_paced or error.category in features.get("recoverable", ()))


def _observers(state: RequestState, extensions: Sequence[Extension]) -> Observers:
    observers: dict[str, list[Extension]] = {}
    for extension in extensions:
        for kind in extension.get_events(state):
            observers.setdefault(kind, []).append(extension)
    return observers
