"""Having the endpoint itself hold an answer to a schema, where the model can."""

from anthropic_plugins.request.schemas import enforceable
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.util.jsonio import Json


class AnthropicStructuredOutputExtension(Extension):
    name = "anthropic_structured_output"
    required_tags = frozenset({"anthropic", "structured_outputs"})

    def can_enforce(self, schema: Json, tags: frozenset[str]) -> bool:
        return "citing" not in tags and enforceable(schema) is not None

    def prepare(self, state: RequestState) -> None:
        if schema := state["features"].get("output_schema"):
            output_config = state["request"]["payload"].setdefault("output_config", {})
            output_config["format"] = {"type": "json_schema", "schema": enforceable(schema)}
