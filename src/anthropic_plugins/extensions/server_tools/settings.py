"""The settings of server tools, and the declarations that they stand for."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from turnkeep.core.errors import suggest
from turnkeep.core.settings import Config, Name, Setting
from turnkeep.util.jsonio import Json

# Versions that every current model takes, so that a switch of model leaves `tools` as it is.
_TYPES = {
    "web_search": "web_search_20250305",
    "web_fetch": "web_fetch_20250910",
    "code_execution": "code_execution_20260120",
    "tool_search": "tool_search_tool_bm25_20251119",
}
TAG_OF_SETTING = {
    **{key: f"server_tools.{key}" for key in _TYPES},
    "mcp_connectors": "mcp_connector",
}
_CREDENTIAL_NAME = re.compile("auth|key|token|secret|password", re.IGNORECASE)
_WHERE_TOKENS_GO = "Name the token's variable as token_env, or give it in mcp_tokens"


class _Connector(msgspec.Struct, forbid_unknown_fields=True):
    url: Name
    token_env: Name | None = None
    tools: list[Name] | None = None


def _check_options(given: dict[str, Json]) -> dict[str, Json]:
    for key, options in given.items():
        if key not in _TYPES:
            raise ValueError(f"there is no server tool {key!r}. {suggest(key, _TYPES)}")
        for name in options.keys() & {"name", "cache_control"}:
            raise ValueError(f"the {name} of {key} cannot be set")
        if options.get("allowed_domains") is not None and options.get("blocked_domains"):
            raise ValueError(f"{key} takes allowed_domains or blocked_domains, but not both")
        if not re.fullmatch(rf"{key}\w*_\d{{8}}", str(options.get("type", _TYPES[key]))):
            raise ValueError(f"the type of {key} is one of its versions, such as {_TYPES[key]}")
        for name in ("allowed_domains", "blocked_domains", "always_loaded"):
            listed = options.get(name) or []
            if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
                raise ValueError(f"the {name} of {key} is a list of names")
    return given


def _check_connectors(given: dict[str, str | Json]) -> dict[str, Json]:
    connectors = {name: {"url": v} if isinstance(v, str) else v for name, v in given.items()}
    for name, fields in connectors.items():
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ValueError("a connector's name has only letters, digits, _ and -")
        if any(_CREDENTIAL_NAME.search(key) for key in fields.keys() - {"token_env"}):
            raise ValueError(
                f"{name} holds a credential, which would be stored. {_WHERE_TOKENS_GO}"
            )
        connector = msgspec.convert(fields, _Connector)
        url = urlsplit(connector.url)
        if url.scheme != "https" or not url.hostname:
            raise ValueError(f"the URL of {name} must be a whole https:// one")
        if "@" in url.netloc or any(_CREDENTIAL_NAME.search(k) for k, _ in parse_qsl(url.query)):
            raise ValueError(f"the URL of {name} holds a credential. {_WHERE_TOKENS_GO}")
        if connector.token_env and not connector.token_env.isidentifier():
            raise ValueError(f"the token_env of {name} is a variable's name, not the token itself")
    return connectors


def _switch(key: str, description: str, label: str, icon: str) -> Setting:
    # Trusted, so that an imported session cannot give its own history a way out to the web.
    return Setting(key, bool, description, False, label=label, icon=icon, trusted=True)


SETTINGS = (
    _switch("web_search", "Whether the model may search the web.", "Web search", "search"),
    _switch("web_fetch", "Whether the model may read web pages.", "Web fetch", "globe"),
    _switch(
        "code_execution",
        "Whether the model may run code in a container of the endpoint's.",
        "Code execution",
        "terminal",
    ),
    _switch(
        "tool_search",
        "Whether the model looks tools up when it needs them, instead of being sent them all.",
        "Tool search",
        "list",
    ),
    Setting(
        "server_tool_options",
        dict[str, dict[str, Any]],
        "By server tool, more fields of its definition, such as `max_uses`.",
        trusted=True,
        normalize=_check_options,
    ),
    Setting(
        "mcp_connectors",
        dict[str, str | dict[str, Any]],
        "Remote MCP servers that the endpoint calls: by name, a `url`, `token_env` and `tools`.",
        trusted=True,
        bound_to="base_url",
        normalize=_check_connectors,
    ),
    Setting(
        "mcp_tokens",
        dict[str, str],
        "The tokens of MCP connectors, by their URL.",
        secret=True,
        trusted=True,
        bound_to="base_url",
    ),
)


def declaration(config: Config) -> Json | None:
    """All that the settings add to `tools`. It is stored with each reply, and holds no secret.

    With tool search it has `always_loaded`: the local tools that are not deferred.
    """
    declared: Json = {"tools": []}
    for key, default_type in _TYPES.items():
        if not config[key]:
            continue
        options = dict((config["server_tool_options"] or {}).get(key, {}))
        kind = options.pop("type", default_type)
        if key == "tool_search":
            declared["always_loaded"] = sorted(options.pop("always_loaded", None) or ())
        declared["tools"].append({"type": kind, "name": kind.rpartition("_")[0], **options})
    for name, connector in sorted((config["mcp_connectors"] or {}).items()):
        declared["tools"].append(_toolset(name, connector.get("tools"), config["tool_search"]))
    return declared if declared["tools"] else None


def _toolset(name: str, allowed: list[str] | None, is_deferred: bool) -> Json:
    toolset: Json = {"type": "mcp_toolset", "mcp_server_name": name}
    defaults = {"defer_loading": True} if is_deferred else {}
    if allowed is not None:
        defaults["enabled"] = False
        toolset["configs"] = {tool: {"enabled": True} for tool in sorted(allowed)}
    return toolset | ({"default_config": defaults} if defaults else {})
