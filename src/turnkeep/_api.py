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
    QueueFull,
    SessionBusy,
    SessionNotFound,
    StoreError,
    TurnInterrupted,
    TurnkeepError,
)
from turnkeep.core.events import (
    ApprovalEvent,
    DiscardEvent,
    DoneEvent,
    Event,
    NoticeEvent,
    OutputEvent,
    ProgressEvent,
    ReasoningEvent,
    RoundEndEvent,
    RoundStartEvent,
    SubagentEvent,
    TextEvent,
    ToolCallEvent,
    ToolInputEvent,
    ToolResultEvent,
)
from turnkeep.core.messages import Message, Reply, ToolCall
from turnkeep.core.services import FileInfo
from turnkeep.core.usage import Usage
from turnkeep.engine.model_request import ModelRequest
from turnkeep.engine.tokens import TokenCount
from turnkeep.engine.worker import TurnInfo
from turnkeep.store.listing import SessionInfo
from turnkeep.tools.tool import Tool, ToolContext, ToolError, Toolset
from turnkeep.util.text import printable

__all__ = [
    "Agent",
    "ApprovalEvent",
    "AsyncStream",
    "Attachment",
    "ConfigError",
    "DiscardEvent",
    "DoneEvent",
    "Event",
    "FileInfo",
    "Message",
    "ModelRequest",
    "NoticeEvent",
    "OutputError",
    "OutputEvent",
    "ProgressEvent",
    "ProtocolError",
    "ProviderError",
    "ProviderRequestCancelled",
    "QueueFull",
    "ReasoningEvent",
    "RemoteFile",
    "Reply",
    "RoundEndEvent",
    "RoundStartEvent",
    "Session",
    "SessionBusy",
    "SessionInfo",
    "SessionNotFound",
    "Spending",
    "StoreError",
    "Stream",
    "SubagentEvent",
    "TextEvent",
    "TokenCount",
    "Tool",
    "ToolCall",
    "ToolCallEvent",
    "ToolContext",
    "ToolError",
    "ToolInputEvent",
    "ToolResultEvent",
    "Toolset",
    "TurnInfo",
    "TurnInterrupted",
    "TurnkeepError",
    "Usage",
    "printable",
    "save_settings",
]
