"""The names that `turnkeep` exports."""

from turnkeep.agent.agent import Agent
from turnkeep.agent.config_edit import save_settings
from turnkeep.agent.session import Session
from turnkeep.agent.spending import Spending
from turnkeep.agent.streams import AsyncStream, Stream
from turnkeep.core.attachments import Attachment, RemoteFile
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
from turnkeep.core.services import FileInfo
from turnkeep.core.usage import Usage
from turnkeep.engine.tokens import TokenCount
from turnkeep.store.listing import SessionInfo
from turnkeep.tools.tool import Tool, ToolContext, ToolError
from turnkeep.util.text import printable

__all__ = [
    "Agent",
    "AsyncStream",
    "Attachment",
    "ConfigError",
    "Event",
    "FileInfo",
    "Message",
    "OutputError",
    "ProtocolError",
    "ProviderError",
    "ProviderRequestCancelled",
    "RemoteFile",
    "Reply",
    "Session",
    "SessionBusy",
    "SessionInfo",
    "SessionNotFound",
    "Spending",
    "StoreError",
    "Stream",
    "TokenCount",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "TurnkeepError",
    "Usage",
    "printable",
    "save_settings",
]
