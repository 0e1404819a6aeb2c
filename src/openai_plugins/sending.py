"""Sending a prepared request, again if that may help, and taking in its reply."""

import time
from collections.abc import Callable, Sequence

from openai_plugins import convert
from openai_plugins.endpoint import Endpoint, sdk_loader, signer_of
from openai_plugins.models import is_openais, ollamas_window
from openai_plugins.reducer import Reducer
from openai_plugins.request import with_options
from turnkeep.core.endpoints import retrying
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.events import Emit
from turnkeep.core.messages import Native, StopReason, unique_call_ids
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.request import BrokenTry, may_be_billed
from turnkeep.core.usage import as_count
from turnkeep.util.jsonio import Json, as_mapping, dumps, mappings_in

_STOP_REASONS: dict[str, StopReason] = {
    "completed": "end_turn",
    "max_output_tokens": "max_tokens",
    "max_tokens": "max_tokens",
    "content_filter": "refusal",
    "refusal": "refusal",
}


async def send(state: RequestState, extensions: Sequence[Extension], emit: Emit | None) -> None:
    config, request = state["config"], state["request"]
    payload = with_options(request["payload"], config["openai_request_options"])
    body = dumps(payload | {"stream": True} if config["streaming"] else payload)
    observe = _observer(state, extensions, emit) if emit else None
    reducer = Reducer(None)

    def listen(late: Emit) -> None:
        nonlocal emit, observe
        emit, observe = late, _observer(state, extensions, late)
        reducer.listen(emit, observe)

    state["listen"] = listen
    await sdk_loader.load()
    from openai_plugins import transport

    async def attempt() -> None:
        nonlocal reducer
        reducer, began, request_id = Reducer(emit, observe), time.perf_counter(), None
        try:
            request_id = await transport.post_response(
                Endpoint.of(config), body, request["headers"], request["timeout"], reducer
            )
            state["features"]["seconds"] = time.perf_counter() - began
            _complete(state, reducer, payload)
            await _check_window(state)
        except BaseException as error:
            state["accumulator"]["content"] = reducer.partial_items()
            if reducer.has_started or may_be_billed(error):
                usage = as_mapping((reducer.response or {}).get("usage"))
                state["broken"].append(BrokenTry(usage or None, reducer.output_size))
            if isinstance(error, ProviderError):
                error.provider_request_id = error.provider_request_id or request_id
            raise
        if request_id:
            state["accumulator"]["_metadata"]["provider_request_id"] = request_id

    def may_retry(error: ProviderError) -> bool:
        is_paced = state["features"].get("paced") and error.category == "rate_limit"
        return not (reducer.output_size or is_paced)

    await retrying(attempt, config["max_retries"], may_retry, emit)


def _complete(state: RequestState, reducer: Reducer, payload: Json) -> None:
    """Fill the accumulator, or raise if the reply did not truly end."""
    if (response := reducer.response) is None:
        words = "The stream ended before response.completed, so the reply is unfinished."
        raise ProtocolError(words, retryable=True)
    if response["status"] == "failed" or response.get("error"):
        raise Endpoint.of(state["config"]).error(200, {"error": response.get("error")}, {})
    if response["status"] not in ("completed", "complete", "incomplete"):
        raise ProtocolError("The endpoint gave a response that it has not finished.")
    items, model, usage = reducer.items(), state["model"], as_mapping(response.get("usage"))
    reason = _raw_stop_reason(response, items, payload)
    meta: Json = {
        "stop_reason": _STOP_REASONS.get(reason, "other"),
        "raw_stop_reason": reason,
        "origin": {"signer": signer_of(state["config"]), "model": model["id"]},
        "response": response,
        **({"discarded": True} if reason == "content_filter" else {}),
    }
    if calls := convert.calls_in(items, meta):
        given = [call.get("call_id") or "" for call in calls]
        meta["call_ids"] = unique_call_ids(given, state["history"].call_ids)
    if calls and reason == "completed":  # What was cut off stays unread, however sound it looks.
        meta["stop_reason"] = "tool_use"
        for at, call in enumerate(calls):
            if convert.arguments_of(call, meta, at) is None:
                repaired = state["tool_interop"].repair(call["arguments"])
                meta.setdefault("repaired_inputs", {})[str(at)] = repaired
    state["accumulator"]["content"], state["raw_usage"] = items, usage or None
    state["accumulator"]["_metadata"] |= meta


async def _check_window(state: RequestState) -> None:
    """Ollama cuts a prompt to fit its window, and does not say so."""
    model, window = state["model"], state["model"]["max_input_tokens"]
    if model["on_ollama"] and not window:
        window = await ollamas_window(Endpoint.of(state["config"]), model["id"])
    counted = as_count((state["raw_usage"] or {}).get("input_tokens")) or 0
    if window and counted >= window and not is_openais(model["id"]):
        words = f"The prompt is too long: it fills the window of {window:,} tokens. Send less."
        raise ProviderError(words, category="too_long")
    if window:
        state["accumulator"]["_metadata"]["context_window"] = window


def _raw_stop_reason(response: Json, items: list[Native], payload: Json) -> str:
    if response["status"] == "incomplete":
        return str(as_mapping(response.get("incomplete_details")).get("reason") or "incomplete")[
            :64
        ]
    written = as_count(as_mapping(response.get("usage")).get("output_tokens")) or 0
    limit = None if is_openais(payload["model"]) else as_count(payload.get("max_output_tokens"))
    if limit and written >= limit:
        return "max_output_tokens"  # Ollama and llama-server call even that complete.
    said = (part for item in items for part in mappings_in(item.get("content")))
    return "refusal" if any(part.get("type") == "refusal" for part in said) else "completed"


def _observer(
    state: RequestState, extensions: Sequence[Extension], emit: Emit
) -> Callable[[Json], None] | None:
    wanting = [(each, kinds) for each in extensions if (kinds := each.get_events(state))]

    def observe(event: Json) -> None:
        for extension, kinds in wanting:
            for shown in extension.on_event(state, event) if event["type"] in kinds else ():
                emit(shown)

    return observe if wanting else None
