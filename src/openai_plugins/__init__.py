"""A provider for OpenAI's Responses API, on turnkeep's public plugin contract."""

from openai_plugins.provider import OpenAIProvider

__all__ = ["OpenAIProvider"]
