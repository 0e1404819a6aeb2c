"""The one module that imports the SDK. It sends ready bytes, and hands out plain mappings."""

import os
from functools import partial
from typing import Any

import httpx2
import openai

from openai_plugins.endpoint import Endpoint, is_official
from openai_plugins.reducer import EVENT_TYPES, Reducer
from turnkeep.core.transport.exchange import Sdk, exchange
from turnkeep.core.transport.frames import feed_events
from turnkeep.core.transport.pool import redact_logs
from turnkeep.core.transport.reading import Reading
from turnkeep.util.jsonio import Json


class _Client:
    def __init__(self, endpoint: Endpoint, http: httpx2.AsyncClient) -> None:
        self._url, self._headers = endpoint.base_url, _headers(endpoint)
        self._sdk = openai.AsyncOpenAI(
            api_key="unused",  # With none, the SDK would look for one in the environment.
            base_url=endpoint.base_url,
            timeout=None,
            max_retries=0,
            http_client=http,
        )

    async def open(self, method: str, path: str, call: Json) -> Any:
        options = {"headers": self._headers | call.pop("headers", {})}
        send = getattr(self._sdk, method)
        return await send(
            self._url + path, cast_to=httpx2.Response, options=options, stream=True, **call
        )


def _headers(endpoint: Endpoint) -> Json:
    """The SDK would send what the environment says of an account to any host."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    ambient = [line.partition(":")[0].strip() for line in custom if ":" in line]
    if not is_official(endpoint.base_url):
        ambient += ["OpenAI-Organization", "OpenAI-Project"]
    own = {
        "Content-Type": "application/json",
        "Authorization": f"Bearer {endpoint.key.reveal()}" if endpoint.key else openai.omit,
        **dict(endpoint.headers),
    }
    by_lower = {name.lower(): value for name, value in own.items()}
    return {name: by_lower.get(name.lower(), openai.omit) for name in ambient} | own


_exchange = partial(exchange, Sdk(_Client, openai.OpenAIError, openai.APIStatusError))
redact_logs("openai._base_client", "openai._response", "openai._legacy_response", "openai._retry")


async def post_response(
    endpoint: Endpoint, body: bytes, headers: dict[str, str], timeout: float, reducer: Reducer
) -> str | None:
    """Feed the reply, streamed or whole. Returns the request id."""

    async def read(reading: Reading) -> None:
        if reading.is_stream:
            await feed_events(reading, reducer.feed, "response.output_text.delta", EVENT_TYPES)
        else:
            reducer.feed_whole(await reading.json())

    call = {"content": body, "headers": headers}
    return (await _exchange(endpoint, timeout, "post", "/responses", call, read)).request_id


async def get_json(endpoint: Endpoint, path: str, timeout: float) -> Any:
    return (await _exchange(endpoint, timeout, "get", path, {}, Reading.json)).value
