"""Who is measured, and in which environment."""

from collections.abc import Callable
from typing import NamedTuple

import clients
import peer_clients as peers


class Client(NamedTuple):
    title: str
    way: str
    make: Callable
    environment: str | None = "main"
    """A file of peers/, or None for turnkeep's own."""
    role: str = "peer"
    """A `reference` is shown, and is not compared with: it is no library's default."""


def _both(key, title, sync, asynchronous, *more):
    return {
        f"{key}-sync": Client(title, "sync", sync, *more),
        f"{key}-async": Client(title, "async", asynchronous, *more),
    }


CLIENTS = {
    **_both("turnkeep", "turnkeep", clients.turnkeep_sync, clients.turnkeep_async, None, "ours"),
    **_both("sdk", "SDK helper", clients.sdk_sync, clients.sdk_async),
    **_both("chatlas", "chatlas", peers.chatlas_sync, peers.chatlas_async),
    **_both("pydantic-ai", "pydantic-ai", peers.pydantic_ai_sync, peers.pydantic_ai_async),
    **_both("langchain", "langchain-anthropic", peers.langchain_sync, peers.langchain_async),
    **_both("llm", "llm", peers.llm_sync, peers.llm_async, "llm"),
    **_both("litellm", "LiteLLM", peers.litellm_sync, peers.litellm_async),
    "sdk-aiohttp": Client("SDK helper on aiohttp", "async", clients.sdk_aiohttp, role="reference"),
    "floor-sync": Client("Floor: raw events", "sync", clients.sync_floor, role="reference"),
    "floor-async": Client("Floor: raw events", "async", clients.floor, role="reference"),
    "floor-uvloop": Client("Floor: raw events", "uvloop", clients.floor, role="reference"),
    "floor-durable": Client("Floor with commits", "async", clients.durable_floor, role="reference"),
}
