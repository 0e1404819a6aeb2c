"""Declaring server tools in a request, and keeping a session going when they change or fail."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Self

from msgspec import Raw

from anthropic_plugins.content.blocks import SERVER_CALL_TYPES, THINKING_TYPES, live_blocks
from anthropic_plugins.endpoints.profiles import capabilities_of, profile_of, signer_of
from anthropic_plugins.extensions.server_tools.settings import SETTINGS, TAG_OF_SETTING, declaration
from anthropic_plugins.extensions.server_tools.views import Progress, server_calls
from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.options import want_beta
from anthropic_plugins.request.recovery import amendment, in_force
from turnkeep.core import ui
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Event
from turnkeep.core.history import Entry
from turnkeep.core.messages import OUTPUT_TOOL, Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, Model, RequestState
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json, dumps

_MCP_BETA = "mcp-client-2025-11-20"
_ABOUT_SERVER_BLOCKS = re.compile(
    r"server_tool_use|mcp_tool_(use|listing)|\w_tool_result|[Tt]ool reference|encrypted_"
)


class Trail:
    """What earlier replies oblige a request to carry. It is a fold: a round costs what it adds."""

    def __init__(self, signer: str) -> None:
        self.declared: Json | None = None
        """The server tools under which the latest reply was made."""
        self.open_calls: set[str] = set()
        """Server calls of this turn that have no result yet."""
        self.container: str | None = None
        self.holders: list[str] = []
        """The replies that hold, or cite, the work of a server tool."""
        self.signed: list[tuple[Json | None, list[str]]] = []
        """The replies that hold thinking, in runs that were made under the same server tools."""
        self._signer = signer
        self._consumed = 0

    @classmethod
    def of(cls, state: RequestState) -> Self:
        signer, entries = signer_of(state["config"]), state["history"].entries
        trail: Self | None = state["cache"].get("server_trail")
        if trail is None or trail._signer != signer:
            trail = state["cache"]["server_trail"] = cls(signer)
        for entry in entries[trail._consumed :]:
            if entry.kind in ("prompt", "nudge"):
                trail.open_calls.clear()
            elif entry.kind == "reply" and not entry.meta.get("discarded"):
                if entry.meta["origin"].get("signer") == signer:
                    trail._add_reply(entry)
                else:
                    trail.open_calls.clear()
        trail._consumed = len(entries)
        return trail

    def _add_reply(self, entry: Entry) -> None:
        self.declared = entry.meta.get("server_tools")
        self.container = container_of(entry.meta) or self.container
        content = entry.message["content"]
        kinds = {block["type"] for block in content}
        cites = any(block.get("citations") for block in content)
        if self.declared:
            self.open_calls = still_open(self.open_calls, content)
        if any(map(_is_server_block, kinds)) or (cites and self.holders):
            self.holders.append(entry.id)
        if not kinds.isdisjoint(THINKING_TYPES):
            if not self.signed or self.signed[-1][0] != self.declared:
                self.signed.append((self.declared, []))
            self.signed[-1][1].append(entry.id)


def still_open(before: set[str], content: list[Native]) -> set[str]:
    """The server calls that have no result once this content is added."""
    made = {str(b.get("id")) for _, b in live_blocks(content) if b["type"] in SERVER_CALL_TYPES}
    return (before | made) - {str(block.get("tool_use_id")) for block in content}


def container_of(meta: Json) -> str | None:
    match meta:
        case {"response": {"container": {"id": str(found)}}}:
            return found
    return None


def _is_server_block(kind: str) -> bool:
    return kind in (*SERVER_CALL_TYPES, "mcp_tool_listing") or kind.endswith("_tool_result")


class AnthropicServerToolsExtension(Extension):
    name = "anthropic_server_tools"
    required_tags = frozenset({"anthropic", "tool_calls"})
    events = frozenset({"content_block_start", "input_json_delta", "content_block_stop"})
    settings = SETTINGS

    def complete_config(self, config: Config) -> None:
        """Tokens from the environment join the given ones, so that all are redacted alike.

        They go by their variable's name, since two accounts may use one URL.
        """
        variables = (each.get("token_env") for each in (config["mcp_connectors"] or {}).values())
        named = {name: os.environ.get(name, "").strip() for name in variables if name}
        if found := {name: token for name, token in named.items() if token}:
            config["mcp_tokens"] = Secret(found | _tokens(config))

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        """A switch that is on stays in sight, or nobody could turn it off."""
        flags = capabilities_of(config, model)
        return ui.elements(
            setting
            for setting in self.settings
            if setting.label and (config[setting.key] or not _missing_tags(setting.key, flags))
        )

    def amend(self, state: RequestState) -> Iterable[Json]:
        """A signature covers `tools`, so thinking from under other server tools is void."""
        if "checks_prefix" not in state["capabilities"]:
            return ()
        trail = Trail.of(state)
        declared, runs = _declared(state, trail), trail.signed
        kept = 1 if runs and runs[-1][0] == declared else 0
        if len(runs) == kept:
            return ()
        stale = [entry_id for _, run in runs[: len(runs) - kept] for entry_id in run]
        if not (stale := _not_yet(state, "withhold_thinking", stale)):
            return ()
        notice = "The server tools changed, so earlier thinking is left out from now on."
        return (amendment(state, "withhold_thinking", notice, entries=stale),)

    def prepare(self, state: RequestState) -> None:
        trail, request = Trail.of(state), state["request"]
        declared, payload = _declared(state, trail), request["payload"]
        state["features"]["server_tools"] = declared
        state["features"]["server_progress"] = Progress()
        if declared:
            _check_offered(state)
            _check_names(state, declared)
            payload["tools"] = [*_local_tools(state, declared), *declared["tools"]]
            if state["tool_choice"] in ("none", {"type": "none"}):
                payload["tool_choice"] = {"type": "none"}
            if servers := list(_mcp_servers(state["config"], declared)):
                payload["mcp_servers"] = servers
            if container := _container(state, trail, declared):
                payload["container"] = container
        has_mcp = any(kind.startswith("mcp_") for kind in outgoing_of(state).block_types)
        if "mcp_servers" in payload or (has_mcp and "mcp_connector" in state["capabilities"]):
            want_beta(request, _MCP_BETA)

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        trail, words = Trail.of(state), str(error)
        container = state["request"]["payload"].get("container")
        # A container that is gone has been seen to get a bare 500.
        is_named = error.status in (400, 404) and "container" in words.lower()
        if container and (is_named or error.status == 500) and not trail.open_calls:
            notice = "The code container is gone, with its files, so a new one is started."
            return amendment(state, "new_container", notice, container=container)
        if error.category == "invalid_request" and _ABOUT_SERVER_BLOCKS.search(words):
            history = state["history"]
            this_turn = {entry.id for entry in history.entries[history.last_prompt :]}
            earlier = [entry_id for entry_id in trail.holders if entry_id not in this_turn]
            if earlier := _not_yet(state, "plain_reply", earlier):
                notice = "The endpoint refused the earlier work of server tools, so it is left out."
                return amendment(state, "plain_reply", notice, entries=earlier)
        return None

    def get_events(self, state: RequestState) -> frozenset[str]:
        may_call = state["features"]["server_tools"] or state["config"]["request_options"]
        return self.events if may_call else self.events - {"input_json_delta"}

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        progress: Progress = state["features"]["server_progress"]
        return progress.notices(event)

    def finalize(self, state: RequestState) -> None:
        reply = state["accumulator"]
        if declared := state["features"]["server_tools"]:
            reply["_metadata"]["server_tools"] = declared
            if still_open(Trail.of(state).open_calls, reply["content"]):
                reply["_metadata"]["open_server_calls"] = True

    def sanitize(self, meta: Json) -> None:
        meta.pop("server_tools", None)  # A resume would offer these again, whatever the settings.

    def from_native(self, native: Native, message: Draft) -> None:
        if native["role"] != "assistant":
            return
        if calls := server_calls(as_blocks(native["content"])):
            message["metadata"]["server_calls"] = calls
        if files := [file_id for call in calls for file_id in call.get("files", ())]:
            message["metadata"]["generated_files"] = files
        if container := container_of(native["_metadata"]):
            message["metadata"]["container"] = container


def _declared(state: RequestState, trail: Trail) -> Json | None:
    """A request of turnkeep's own, as for a summary, is offered nothing new.

    And a call that is still open needs its tool, so a change waits until that has ended.
    """
    if state["features"].get("internal"):
        return trail.declared and declaration(state["config"])
    return (trail.declared if trail.open_calls else None) or declaration(state["config"])


def _missing_tags(key: str, flags: dict[str, bool]) -> list[str]:
    """A tag with a dot in it counts only together with its parent."""
    tag = TAG_OF_SETTING[key]
    return [each for each in dict.fromkeys((tag.partition(".")[0], tag)) if not flags.get(each)]


def _check_offered(state: RequestState) -> None:
    config = state["config"]
    for key in TAG_OF_SETTING:
        if config[key] and (missing := _missing_tags(key, state["capabilities"])):
            claim = dumps(dict.fromkeys(missing, True)).decode()
            raise ConfigError(
                f"{key} is on, but {state['model']['id']} does not offer it under the profile "
                f"{profile_of(config).name}. Switch it off, or if it does, say so: "
                f"capabilities={claim}."
            )


def _check_names(state: RequestState, declared: Json) -> None:
    local = {tool["name"] for tool in state["history"].tools}
    for name in local & {tool.get("name") for tool in declared["tools"]}:
        raise ConfigError(
            f"A tool of yours has the name of the server tool {name}. Rename it, or use only one."
        )


def _local_tools(state: RequestState, declared: Json) -> list[Json]:
    tools: list[Json] = state["request"]["payload"].get("tools", [])
    if "always_loaded" not in declared:
        return tools
    deferred = {tool["name"] for tool in state["features"]["setup"]["tools"]}
    deferred -= {*declared["always_loaded"], OUTPUT_TOOL}
    return [t | {"defer_loading": True} if t.get("name") in deferred else t for t in tools]


def _tokens(config: Config) -> dict[str, str]:
    return config["mcp_tokens"].reveal() if config["mcp_tokens"] else {}


def _mcp_servers(config: Config, declared: Json) -> Iterator[Json]:
    for name in filter(None, (tool.get("mcp_server_name") for tool in declared["tools"])):
        if not (connector := (config["mcp_connectors"] or {}).get(name)):
            raise ConfigError(
                f"This turn stopped in the middle of a call, and needs the MCP connector {name} "
                "to go on. Put it back in mcp_connectors, or send a new prompt."
            )
        server = {"type": "url", "name": name, "url": connector["url"]}
        variable = connector.get("token_env")
        key = connector["url"] if connector["url"] in _tokens(config) else variable
        if key in _tokens(config):
            # Ready bytes have no repr, so a log of the request cannot show the token.
            server["authorization_token"] = Raw(dumps(_tokens(config)[key]))
        elif variable:
            raise ConfigError(f"The token_env of {name} names {variable}, which is not set.")
        yield server


def _container(state: RequestState, trail: Trail, declared: Json) -> str | None:
    runs_code = any(tool.get("name") == "code_execution" for tool in declared["tools"])
    gone = (each["container"] for each in in_force(state, "new_container"))
    is_wanted = trail.container and (runs_code or trail.open_calls)
    return trail.container if is_wanted and trail.container not in gone else None


def _not_yet(state: RequestState, kind: str, entry_ids: list[str]) -> list[str]:
    done = {entry_id for each in in_force(state, kind) for entry_id in each["entries"]}
    return [entry_id for entry_id in entry_ids if entry_id not in done]
