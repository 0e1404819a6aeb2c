"""The names that `turnkeep` exports."""

from turnkeep.agent.agent import Agent
from turnkeep.agent.session import Session
from turnkeep.agent.streams import AsyncStream, Stream
from turnkeep.agent.tools import Tool, ToolContext, ToolError
from turnkeep.core.errors import (
    ConfigError,
    OutputError,
    ProtocolError,
    ProviderError,
    ProviderRequestCancelled,
    SessionBusy,
    SessionNotFound,
    StoreError,
    TurnkeepError,
)
from turnkeep.core.events import Event
from turnkeep.core.messages import Message, Reply, ToolCall
from turnkeep.core.text import printable
from turnkeep.core.usage import Usage

__all__ = [
    "Agent",
    "AsyncStream",
    "ConfigError",
    "Event",
    "Message",
    "OutputError",
    "ProtocolError",
    "ProviderError",
    "ProviderRequestCancelled",
    "Reply",
    "Session",
    "SessionBusy",
    "SessionNotFound",
    "StoreError",
    "Stream",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "TurnkeepError",
    "Usage",
    "printable",
]
