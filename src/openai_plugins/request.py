"""The body of a request."""

from openai_plugins.outgoing import Outgoing, in_force
from openai_plugins.schemas import enforceable
from turnkeep.core.errors import ConfigError
from turnkeep.core.plugins import RequestState
from turnkeep.core.records import ToolSpec
from turnkeep.core.request import checked_tool_choice
from turnkeep.util.jsonio import Json


def payload_of(state: RequestState) -> Json:
    config, history = state["config"], state["history"]
    assets = history.prompt.native["_metadata"].get("assets", ()) if history.prompt else ()
    if any("signer" in each for each in assets):
        raise ConfigError("That file was uploaded to another provider. Attach the file itself.")
    system = history.setup["system"] if history.setup else ()
    payload = {
        "model": state["model"]["id"],
        "store": False,
        "instructions": "\n\n".join(fragment["text"] for fragment in system) or None,
        "input": Outgoing(state).items(),
        "max_output_tokens": config["max_tokens"],
        **_tools(state),
        **_reasoning(state),
    }
    if schema := state["features"].get("output_schema"):
        form = {"type": "json_schema", "name": "answer", "strict": True}
        payload["text"] = {"format": form | {"schema": enforceable(schema)}}
    return {name: value for name, value in payload.items() if value is not None}


def with_options(payload: Json, options: Json | None) -> Json:
    """An option such as `text.verbosity` must not take the place of `text.format`."""
    merged = dict(payload)
    for name, value in (options or {}).items():
        both = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = with_options(merged[name], value) if both else value
    return {name: value for name, value in merged.items() if value is not None}


def _reasoning(state: RequestState) -> Json:
    config = state["config"]
    effort, summary = config["openai_reasoning_effort"], config["openai_reasoning_summary"]
    if "reasoning_controls" in state["capabilities"] and not in_force(state, "no_summary"):
        summary = summary or "auto"
    asked = with_options({}, {"effort": effort, "summary": None if summary == "none" else summary})
    # OpenAI now sends it unasked, but not every deployment of its models does.
    include = (
        ["reasoning.encrypted_content"] if "reasoning_controls" in state["capabilities"] else None
    )
    return {"reasoning": asked or None, "include": include}


def _tools(state: RequestState) -> Json:
    choice, tools = checked_tool_choice(state), state["history"].tools
    if not tools:
        return {}
    enforces = "structured_outputs" in state["capabilities"] and not in_force(state, "no_strict")
    fields: Json = {"tools": [_tool(each, enforces) for each in tools]}
    if choice and choice["type"] in ("tool", "function"):
        fields["tool_choice"] = {"type": "function", "name": choice.get("name")}
    elif choice:
        fields["tool_choice"] = "required" if choice["type"] == "any" else choice["type"]
    if choice and choice.get("disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: ToolSpec, enforces: bool) -> Json:
    """Unless it is told not to, the API makes a tool strict, and so each parameter required."""
    strict = enforceable(tool["input_schema"]) if enforces and tool.get("strict") else None
    return {
        "type": "function",
        "name": tool["name"],
        "description": tool.get("description", ""),
        "parameters": strict or tool["input_schema"],
        "strict": strict is not None,
    }
