"""The SDK's client for an endpoint: the usual one, or that of a cloud."""

import os
from collections.abc import Mapping
from typing import Any, cast

import anthropic
import httpx2

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.transport import oauth
from turnkeep.util.jsonio import Json, loads

# These clients move fields between the URL, the headers and the body, so they take no bytes.
# They are the client's own. Left out, the SDK makes a deep copy of a default for each.
_OPTIONS: Json = {"timeout": None, "max_retries": 0, "params": {}}
_REWRITING = ("bedrock", "vertex")


class Client:
    def __init__(self, endpoint: Endpoint, http: httpx2.AsyncClient) -> None:
        self._endpoint = endpoint
        self._sdk = self._streaming_sdk = _sdk_client(endpoint, http)
        if endpoint.cloud == "bedrock":
            # Given any middleware, the SDK turns AWS's binary frames into the usual events.
            self._streaming_sdk = self._sdk.with_middleware(_pass_on)

    async def open(self, method: str, path: str, call: Json) -> httpx2.Response:
        """The response, with its body unread. `call` has `options`, and `content` or `files`."""
        sdk = self._sdk
        if not self._endpoint.cloud:
            path = self._endpoint.base_url + path  # The SDK would parse it twice more to join them.
        if self._endpoint.cloud in _REWRITING and call.get("content"):
            body = loads(call["content"]) | {"anthropic_version": self._endpoint.version}
            call = {"options": call["options"], "body": body}
            sdk = self._streaming_sdk if body.get("stream") else sdk

        async def send(headers: Mapping[str, str]) -> httpx2.Response:
            given = call | {"options": _OPTIONS | call["options"] | {"headers": headers}}
            given |= {} if method == "delete" else {"stream": True}
            response = await getattr(sdk, method)(path, cast_to=httpx2.Response, **given)
            return cast(httpx2.Response, response)

        if self._endpoint.login and not self._endpoint.cloud:
            return await oauth.authorized(self._endpoint, call["options"]["headers"], send)
        return await send(call["options"]["headers"])


async def _pass_on(request: Any, call_next: Any) -> Any:
    return await call_next(request)


def _sdk_client(endpoint: Endpoint, http: httpx2.AsyncClient) -> Any:
    key = endpoint.key.reveal() if endpoint.key else None
    common: Json = {
        "base_url": endpoint.base_url,
        "default_headers": _headers(endpoint),
        "timeout": None,
        "max_retries": 0,
        "open_telemetry": False,
        "http_client": http,
    }
    # A cloud's client with no key looks for the machine's credentials. `clouds.check` has
    # made sure that those may go to this host.
    match endpoint.cloud:
        case "bedrock":
            return anthropic.AsyncAnthropicBedrock(
                api_key=key, aws_region=endpoint.region, **common
            )
        case "bedrock-mantle":
            return anthropic.AsyncAnthropicBedrockMantle(
                api_key=key, aws_region=endpoint.region, **common
            )
        case "vertex":
            common["base_url"] += "/v1"
            return anthropic.AsyncAnthropicVertex(
                access_token=key, region=endpoint.region, project_id=endpoint.project, **common
            )
        case "foundry":
            return anthropic.AsyncAnthropicFoundry(api_key=key, **common)
    # With no key at all, the SDK would look for one in the environment and on disk.
    return anthropic.AsyncAnthropic(api_key="unused", **common)


def _headers(endpoint: Endpoint) -> Any:
    """The SDK applies ANTHROPIC_CUSTOM_HEADERS to any host, so each of its names is left out."""
    ambient = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    own = {
        "Content-Type": "application/json",
        "anthropic-version": endpoint.version,
        "Authorization": anthropic.omit,
        **dict(endpoint.headers),
    }
    if endpoint.key and endpoint.auth_header == "authorization":
        own["Authorization"] = f"Bearer {endpoint.key.reveal()}"
    elif endpoint.key:
        own["X-Api-Key"] = endpoint.key.reveal()
    if endpoint.cloud in _REWRITING:
        own["anthropic-version"] = anthropic.omit
    if not endpoint.reuse_connections:
        own["Connection"] = "close"
    by_lower = {name.lower(): value for name, value in own.items()}
    names = (line.partition(":")[0].strip() for line in ambient if ":" in line)
    return {name: by_lower.get(name.lower(), anthropic.omit) for name in names} | own
