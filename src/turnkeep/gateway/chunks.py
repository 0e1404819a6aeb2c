"""The parts of a chat completion that the gateway reads. An ordinary response is one big chunk."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from turnkeep.gateway.errors import upstream_fault
from turnkeep.util import jsonio


class Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallPiece(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None


class Part(Struct):
    """Mistral's content, once it reasons."""

    text: str | None = None
    thinking: "str | list[Part] | None" = None


class Delta(Struct):
    content: str | list[Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None
    tool_calls: list[CallPiece] | None = None


class Choice(Struct):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    """Where vLLM names the stop sequence that it met."""
    matched_stop: Any = None
    """Where SGLang does."""
    error: Any = None


class PromptDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    """DeepSeek's name for the cached tokens."""


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    """`error`, where older vLLM and SGLang send one with no wrapper."""


_decode = msgspec.json.Decoder(Chunk).decode


def parse(data: str | bytes) -> Chunk:
    with suppress(ValueError, RecursionError):
        return _decode(data)
    try:
        return msgspec.convert(jsonio.loads(data), Chunk)  # It takes half a surrogate pair.
    except ValueError:
        raise upstream_fault("sent something that is not a chat completion") from None
