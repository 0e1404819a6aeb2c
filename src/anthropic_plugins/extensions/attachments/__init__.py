"""Images, PDFs and text files in prompts and tool results, and the citations that come back."""

from anthropic_plugins.extensions.attachments.extension import AnthropicAttachmentsExtension

__all__ = ["AnthropicAttachmentsExtension"]
