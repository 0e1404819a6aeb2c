"""The Message Batches API."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from anthropic_plugins.api.resources import Resource, checked_id, shaped
from anthropic_plugins.endpoints.profiles import profile_of
from anthropic_plugins.errors import Unshown
from anthropic_plugins.request import build
from anthropic_plugins.request.sending import provenance
from anthropic_plugins.response import completion
from anthropic_plugins.response.reducer import Reducer
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.plugins import RequestState
from turnkeep.core.services import BatchRequest, BatchService
from turnkeep.util.jsonio import Json, dumps, loads
from turnkeep.util.limits import MIB

_PATH = "/v1/messages/batches"
_NOT_IN_A_BATCH = ("speed", "fallbacks")
_CLOCKS_DIFFER_SECONDS = 900


class _Batch(msgspec.Struct):
    id: str
    processing_status: str
    created_at: datetime
    request_counts: dict[str, int]


class _Page(msgspec.Struct):
    data: list[_Batch]


class _Line(msgspec.Struct):
    custom_id: str
    result: dict[str, Any]


class Batches(Resource, BatchService):
    # Well under the API's limits, so that a batch is a bounded share of memory.
    most_requests = 10_000
    most_bytes = 100 * MIB

    def request(self, state: RequestState) -> BatchRequest:
        state["features"]["batch"] = True
        payload, headers = build.finish(state)
        payload = {name: value for name, value in payload.items() if name not in _NOT_IN_A_BATCH}
        betas = filter(None, headers.get("anthropic-beta", "").split(","))
        return BatchRequest(build.encode(state, payload), tuple(betas))

    async def submit(self, requests: Mapping[str, BatchRequest]) -> str:
        listed = [
            {"custom_id": id, "params": msgspec.Raw(each.body)} for id, each in requests.items()
        ]
        betas = ",".join(dict.fromkeys(beta for each in requests.values() for beta in each.betas))
        headers = {"anthropic-beta": betas} if betas else {}
        body = Unshown(dumps({"requests": listed}))
        return (await self._json(_Batch, _PATH, body=body, headers=headers, once=True)).id

    async def find(self, size: int, submitted: float) -> list[str]:
        page = await self._json(_Page, _PATH, params={"limit": 1000})
        slack = self._timeout + _CLOCKS_DIFFER_SECONDS
        recent = (b for b in page.data if abs(b.created_at.timestamp() - submitted) < slack)
        return [batch.id for batch in recent if sum(batch.request_counts.values()) == size]

    async def results(self, batch_id: str) -> dict[str, Json | ProviderError] | None:
        path = f"{_PATH}/{checked_id(batch_id)}"
        batch = await self._json(_Batch, path)
        if batch.processing_status != "ended":
            return None
        found: dict[str, Json | ProviderError] = {}

        def take(data: bytes) -> None:
            try:
                line = shaped(loads(data), _Line)
            except ValueError:
                raise ProtocolError("A batch's results are malformed.", retryable=True) from None
            found[line.custom_id] = self._outcome(line.result)

        async def fetch() -> None:
            from anthropic_plugins.transport import calls

            # Not from `results_url`: the key goes to no address that a response names.
            await calls.read_lines(self._endpoint, f"{path}/results", self._timeout, take)
            if len(found) < sum(batch.request_counts.values()):
                raise ProtocolError("A batch's results ended before the last.", retryable=True)

        await self._retrying(fetch)
        return found

    def accept(self, state: RequestState, reply: Json) -> None:
        reducer = Reducer(None, {})
        reducer.feed({"type": "message_start", "message": reply})
        reducer.feed({"type": "message_stop"})
        completion.complete(state, reducer, profile_of(state["config"]))
        state["accumulator"]["_metadata"] |= provenance(state)
        state["features"]["batch"] = True

    async def cancel(self, batch_id: str) -> None:
        await self._json(dict, f"{_PATH}/{checked_id(batch_id)}/cancel", method="post")

    def _outcome(self, result: Json) -> Json | ProviderError:
        match result:
            case {"type": "succeeded", "message": {"content": _} as message}:
                return dict(message)
            case {"type": "errored", "error": error}:
                return self._endpoint.error(None, error, {})
            case {"type": "expired"}:
                words = "The batch expired before this request had its turn."
                return ProviderError(words, category="timeout", retryable=True)
            case {"type": "canceled"}:
                words = "The batch was cancelled before this request had its turn."
                return ProviderError(words, category="cancelled")
        return ProtocolError("The batch holds neither a reply nor an error for this request.")
