"""How the Messages API names its errors."""

from turnkeep.core.transport.errors import Vocabulary

_BY_TYPE = {
    "invalid_request_error": "invalid_request",
    "authentication_error": "authentication",
    "billing_error": "billing",
    "permission_error": "permission",
    "not_found_error": "not_found",
    "request_too_large": "too_long",
    "exceed_context_size_error": "too_long",
    "rate_limit_error": "rate_limit",
    "timeout_error": "timeout",
    "overloaded_error": "overloaded",
    # In a stream from Bedrock
    "validationException": "invalid_request",
    "throttlingException": "rate_limit",
    "modelTimeoutException": "timeout",
    "serviceUnavailableException": "overloaded",
}
_SPEND_LIMITS = {"enforced_spend_limit_reached", "contract_spend_limit_reached"}
VOCABULARY = Vocabulary(_BY_TYPE, {}, _SPEND_LIMITS, "ANTHROPIC_API_KEY for Claude")


class Unshown(bytes):
    """A body that holds a credential. Error trackers record the variables of each frame."""

    def __repr__(self) -> str:
        return f"<{len(self)} bytes>"
