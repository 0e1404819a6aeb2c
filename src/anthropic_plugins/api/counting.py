"""Asking the endpoint how many tokens a request holds."""

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.request import build
from anthropic_plugins.transport import sdk_loader
from turnkeep.core.errors import ProviderError
from turnkeep.core.plugins import RequestState
from turnkeep.util.jsonio import as_mapping

_COUNTED = (
    *("model", "system", "messages", "tools", "mcp_servers", "tool_choice"),
    *("thinking", "output_config"),
)
_SECONDS = 30.0


async def count_tokens(state: RequestState) -> int | None:
    """None where the endpoint cannot say, as Ollama cannot."""
    await sdk_loader.load()
    from anthropic_plugins.transport import calls

    payload, headers = build.finish(state)
    body = build.encode(state, {name: payload[name] for name in _COUNTED if name in payload})
    endpoint, path = Endpoint.of(state["config"]), "/v1/messages/count_tokens"
    try:
        answer = await calls.request_json(endpoint, path, _SECONDS, body=body, headers=headers)
    except ProviderError as error:
        if error.category in ("authentication", "permission"):
            raise
        return None
    counts = as_mapping(answer)
    count = counts.get("input_tokens", counts.get("inputTokens"))  # Bedrock's own spelling.
    return count if isinstance(count, int) else None
