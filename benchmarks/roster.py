"""Who is measured, and in which environment."""

from collections.abc import Callable
from typing import NamedTuple

import clients
import durable_clients as durable
import peer_clients as peers


class Client(NamedTuple):
    title: str
    way: str
    make: Callable
    environment: str | None = "main"
    """A file of peers/, or None for turnkeep's own."""
    role: str = "peer"
    """A `floor` is shown, and is not compared with: it is no library."""


def _both(key, title, sync, asynchronous, *more):
    return {
        f"{key}-sync": Client(title, "sync", sync, *more),
        f"{key}-async": Client(title, "async", asynchronous, *more),
    }


_OURS = None, "ours"
STREAMING = {
    **_both("turnkeep", "turnkeep", clients.turnkeep_sync, clients.turnkeep_async, *_OURS),
    **_both("sdk", "SDK helper", clients.sdk_sync, clients.sdk_async),
    "sdk-aiohttp": Client("SDK helper on aiohttp", "async", clients.sdk_aiohttp),
    **_both("chatlas", "chatlas", peers.chatlas_sync, peers.chatlas_async),
    **_both("langchain", "langchain-anthropic", peers.langchain_sync, peers.langchain_async),
    # These three are far behind in both ways, so each runs in its cheaper one.
    "pydantic-ai": Client("pydantic-ai", "async", peers.pydantic_ai_async),
    "llm": Client("llm", "sync", peers.llm_sync, "llm"),
    "litellm": Client("LiteLLM", "async", peers.litellm_async),
    "floor-sync": Client("Floor", "sync", clients.sync_floor, role="floor"),
    "floor-async": Client("Floor", "async", clients.floor, role="floor"),
    "floor-commits": Client("Floor with commits", "async", clients.durable_floor, role="floor"),
}
DURABLE = {
    **_both("turnkeep-send", "turnkeep", durable.turnkeep_sync, durable.turnkeep_async, *_OURS),
    **_both("langgraph", "LangGraph", durable.langgraph_sync, durable.langgraph_async, "durable"),
    **_both("agno", "Agno", durable.agno_sync, durable.agno_async, "durable"),
    "openai-agents": Client("OpenAI Agents SDK", "async", durable.openai_agents, "durable"),
    "dbos": Client("pydantic-ai with DBOS", "async", durable.dbos, "durable"),
    "harness": Client("pydantic-ai with its harness", "async", durable.harness, "durable"),
}
PARENTS = {
    "turnkeep-parent": Client("turnkeep", "async", clients.turnkeep_parent, *_OURS),
    "pydantic-ai-parent": Client("pydantic-ai", "async", peers.pydantic_ai_parent),
}
CLIENTS = STREAMING | DURABLE | PARENTS
