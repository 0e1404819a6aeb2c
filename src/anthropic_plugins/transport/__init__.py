"""The one package that imports the SDK, itself imported on first use. It hands out mappings."""

from anthropic_plugins.transport.calls import (
    close_idle,
    download,
    post_message,
    read_lines,
    request_json,
)

__all__ = ["close_idle", "download", "post_message", "read_lines", "request_json"]
