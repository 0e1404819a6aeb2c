"""A scripted Messages server on loopback, for tests of turnkeep and of programs built on it."""

from turnkeep.testing.bank import BankModel
from turnkeep.testing.endpoint import Request, ScriptedEndpoint
from turnkeep.testing.prompt_cache import PromptCache
from turnkeep.testing.replay import Replay
from turnkeep.testing.responses import ScriptedResponses
from turnkeep.testing.rules import Refusal, check_request
from turnkeep.testing.script import (
    Raw,
    Script,
    redacted_thinking,
    stream_events,
    text,
    thinking,
    tool_use,
)

__all__ = [
    "BankModel",
    "PromptCache",
    "Raw",
    "Refusal",
    "Replay",
    "Request",
    "Script",
    "ScriptedEndpoint",
    "ScriptedResponses",
    "check_request",
    "redacted_thinking",
    "stream_events",
    "text",
    "thinking",
    "tool_use",
]
