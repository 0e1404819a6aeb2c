"""Where a request goes, and how the Responses API names its errors."""

from typing import Self

from openai_plugins.settings import OFFICIAL_URL
from turnkeep.core.endpoints import origin_of
from turnkeep.core.settings import Config
from turnkeep.core.transport.address import Address
from turnkeep.core.transport.errors import Vocabulary
from turnkeep.core.transport.loader import Loader

sdk_loader = Loader("openai_plugins.transport")

_BY_TYPE = {"invalid_request_error": "invalid_request", "exceed_context_size_error": "too_long"}
_BY_CODE = {
    "context_length_exceeded": "too_long",
    "string_above_max_length": "too_long",
    "insufficient_quota": "billing",
    "billing_hard_limit_reached": "billing",
    "model_not_found": "not_found",
    "rate_limit_exceeded": "rate_limit",
    "server_is_overloaded": "overloaded",
    # A stream has no status by which to tell that these would only fail again.
    **dict.fromkeys(
        (
            *("invalid_prompt", "invalid_encrypted_content", "data_residency_mismatch"),
            *("bio_policy", "misalignment_policy_violation", "image_content_policy_violation"),
            *("invalid_image", "invalid_image_url", "invalid_image_format", "image_parse_error"),
            *("image_too_large", "image_too_small", "failed_to_download_image"),
        ),
        "invalid_request",
    ),
}


class Endpoint(Address):
    vocabulary = Vocabulary(_BY_TYPE, _BY_CODE, (), "OPENAI_API_KEY for OpenAI")

    @classmethod
    def of(cls, config: Config) -> Self:
        headers = tuple((config["headers"] or {}).items())
        return cls(config["base_url"], config["api_key"], headers, config.secrets)


def is_official(url: str) -> bool:
    return origin_of(url) == origin_of(OFFICIAL_URL)


def signer_of(config: Config) -> str:
    """Reasoning and item ids mean something only to the endpoint that made them."""
    return f"openai {config['base_url']}"
