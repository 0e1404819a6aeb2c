"""The Anthropic Messages provider and its extensions, on turnkeep's public plugin contract."""

from anthropic_plugins.extensions.attachments.extension import AnthropicAttachmentsExtension
from anthropic_plugins.extensions.cost import AnthropicCostExtension
from anthropic_plugins.extensions.prompt_caching import AnthropicPromptCachingExtension
from anthropic_plugins.extensions.reasoning import (
    AnthropicReasoningControlsExtension,
    AnthropicReasoningExtension,
)
from anthropic_plugins.extensions.server_tools.extension import AnthropicServerToolsExtension
from anthropic_plugins.extensions.structured_output import AnthropicStructuredOutputExtension
from anthropic_plugins.extensions.tiers import AnthropicTiersExtension
from anthropic_plugins.extensions.tools import AnthropicToolsExtension
from anthropic_plugins.extensions.usage import AnthropicUsageExtension
from anthropic_plugins.extensions.window import AnthropicWindowExtension
from anthropic_plugins.provider import AnthropicProvider

__all__ = [
    "AnthropicAttachmentsExtension",
    "AnthropicCostExtension",
    "AnthropicPromptCachingExtension",
    "AnthropicProvider",
    "AnthropicReasoningControlsExtension",
    "AnthropicReasoningExtension",
    "AnthropicServerToolsExtension",
    "AnthropicStructuredOutputExtension",
    "AnthropicTiersExtension",
    "AnthropicToolsExtension",
    "AnthropicUsageExtension",
    "AnthropicWindowExtension",
]
