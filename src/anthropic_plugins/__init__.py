"""The Anthropic Messages provider and its extensions, on turnkeep's public plugin contract."""

from anthropic_plugins.extensions.prompt_caching import AnthropicPromptCachingExtension
from anthropic_plugins.extensions.reasoning import AnthropicReasoningExtension
from anthropic_plugins.extensions.reasoning_controls import AnthropicReasoningControlsExtension
from anthropic_plugins.extensions.tools import AnthropicToolsExtension
from anthropic_plugins.extensions.usage import AnthropicUsageExtension
from anthropic_plugins.provider import AnthropicProvider

__all__ = [
    "AnthropicPromptCachingExtension",
    "AnthropicProvider",
    "AnthropicReasoningControlsExtension",
    "AnthropicReasoningExtension",
    "AnthropicToolsExtension",
    "AnthropicUsageExtension",
]
