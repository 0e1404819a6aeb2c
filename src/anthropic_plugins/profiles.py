"""Profiles: data that says what a kind of endpoint accepts. The defaults send nothing optional."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from turnkeep.core.config import Config
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.jsonio import Json

ThinkingPolicy = Literal["omit", "text", "empty_signature"]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    # Finding it
    base_url: str | None = None  # Where it usually is, for messages.
    hosts: tuple[str, ...] = ()  # Host names that are certainly this kind, and need a key.
    port: int | None = None  # A port that is certainly this kind.
    # Talking to it
    auth_header: Literal["authorization", "x-api-key"] = "authorization"
    reuse_connections: bool = True
    permanent_statuses: tuple[
        int, ...
    ] = ()  # Not worth a retry here, whatever they mean elsewhere.
    requires_message_stop: bool = True  # If not, closed blocks and a stop reason end a stream.
    # Its models
    serves_claude: bool = False  # Only then does a `claude-` id say anything about capabilities.
    default_model: str | None = None
    default_max_tokens: int = 8192
    default_tag: str | None = None  # `name` is listed as `name:TAG`.
    takes_any_model_name: bool = False
    discovery_seconds: float = 3600
    window_path: str | None = None  # It cuts long prompts silently, and tells its window here.
    # What it takes
    capabilities: tuple[str, ...] = ()
    reasoning: dict[str, Any] = {}
    signer: str | None = None  # Endpoints with one signer take each other's replies as they are.
    requires_signatures: bool = False
    unsigned_thinking: ThinkingPolicy | None = None
    takes_text_after_calls: bool = True
    honours_tool_choice: bool = True
    joins_blocks: bool = False  # It joins text blocks with nothing between them.
    results_apart: bool = False  # It reorders a message that holds both results and text.


def load_table(name: str) -> Json:
    return tomllib.loads(files("anthropic_plugins").joinpath(name).read_text("utf-8"))


@cache
def built_in() -> dict[str, Profile]:
    return {name: _build(name, row, {}) for name, row in load_table("profiles.toml").items()}


def check_profiles(defined: dict[str, Json]) -> dict[str, Json]:
    _with(defined)
    return defined


def profile_of(config: Config) -> Profile:
    known = _with(config["profiles"]) if config["profiles"] else built_in()
    if name := config["profile"]:
        if name not in known:
            raise ConfigError(f"There is no profile {name!r}. {suggest(name, known)}")
        return known[name]
    url = urlsplit(config["base_url"])
    certain = (p for p in known.values() if url.hostname in p.hosts or p.port == (url.port or 0))
    return next(certain, known["generic"])


def signer_of(config: Config) -> str:
    return profile_of(config).signer or str(config["base_url"])


def _with(defined: dict[str, Json]) -> dict[str, Profile]:
    known = dict(built_in())
    for name, row in defined.items():
        known[name] = _build(name, row, known)
    return known


def _build(name: str, row: Json, known: dict[str, Profile]) -> Profile:
    own = dict(row)
    parent = own.pop("extends", name if name in known else None)
    if parent is not None and parent not in known:
        raise ValueError(
            f"{name} extends {parent!r}, which is no profile. {suggest(parent, known)}"
        )
    inherited = msgspec.structs.asdict(known[parent]) if parent else {}
    if parent != name:
        inherited |= {"hosts": (), "port": None}
    return msgspec.convert({**inherited, **own, "name": name}, Profile)
