"""Profiles: data that says what a kind of endpoint accepts. The defaults send nothing optional."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json, dumps, loads

ThinkingPolicy = Literal["omit", "text", "empty_signature"]
Cloud = Literal["bedrock", "bedrock-mantle", "vertex", "foundry"]
# The clouds, by the names that OpenTelemetry gives them.
_PLATFORMS: dict[Cloud | None, str] = {
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "foundry": "azure.ai.inference",
}
_CAPABILITIES = (
    *("reasoning_controls", "prompt_caching", "explicit_cache_only", "structured_outputs"),
    *("images", "documents", "search_results", "citations", "no_url_sources", "files", "batches"),
    *("context_editing", "mcp_connector", "pricing", "service_tiers", "fast_mode"),
    *("fallback_models", "system_messages", "checks_prefix", "server_tools"),
    *("server_tools.web_search", "server_tools.web_fetch"),
    *("server_tools.code_execution", "server_tools.tool_search"),
)

# Narrow on purpose: with a wildcard, anyone's storage bucket could pass for the cloud's host.
_HOST_PARTS = {
    "{region}": r"(?P<region>[a-z]{2,}(?:-[a-z]+)*(?:-?\d+)?)",
    "{name}": r"[a-z0-9-]+",
}


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of a profile. `extends` names another one to start from.

    The other's `hosts`, `port` and `listed_owner` are not inherited.
    """

    name: str
    # Finding it
    base_url: str | None = None
    """Where it usually is, for messages."""
    hosts: tuple[str, ...] = ()
    """Hosts that are certainly this kind, and need a key. `{region}` or `{name}` is any part."""
    port: int | None = None
    """A port that is certainly this kind."""
    listed_owner: str | None = None
    """The `owned_by` in its list of models that gives it away."""
    # Talking to it
    cloud: Cloud | None = None
    """Which of the SDK's cloud clients it takes."""
    auth_header: Literal["authorization", "x-api-key"] = "authorization"
    reuse_connections: bool = True
    """False for a server that closes them unannounced."""
    permanent_statuses: tuple[int, ...] = ()
    """Not worth a retry here."""
    requires_message_stop: bool = True
    """If not, closed blocks and a stop reason end a stream."""
    # Its models
    serves_claude: bool = False
    """Only then does a `claude-` id say anything about capabilities."""
    default_model: str | None = None
    """The model when none is set. Without it, the only one listed."""
    default_max_tokens: int = 8192
    """The reply limit when the model's is unknown."""
    default_tag: str | None = None
    """`name` is listed as `name:TAG`."""
    takes_any_model_name: bool = False
    """It answers with its one model, whichever is named."""
    lists_models: bool = True
    priced_as: str | None = None
    """Its provider id in genai-prices."""
    discovery_seconds: float = 3600
    """How long its list of models is trusted."""
    window_path: str | None = None
    """It cuts long prompts silently, and tells its window here."""
    # What it takes
    capabilities: tuple[str, ...] = ()
    reasoning: dict[str, Any] = {}
    """`modes`, `efforts` and perhaps `via="chat_template_kwargs"`. Needs `reasoning_controls`."""
    signer: str | None = None
    """Endpoints with one signer take each other's replies as they are."""
    requires_signatures: bool = False
    """It refuses thinking that has no signature."""
    unsigned_thinking: ThinkingPolicy | None = None
    requires_thinking: bool = False
    """It refuses a reply that comes back with no thinking, so an empty block is added."""
    takes_text_after_calls: bool = True
    """If not, a reply's tool calls are sent back last."""
    honours_tool_choice: bool = True
    joins_blocks: bool = False
    """It joins text blocks with nothing between them."""
    results_apart: bool = False
    """It reorders a message that holds both results and text."""

    def __post_init__(self) -> None:
        check_capabilities(dict.fromkeys(self.capabilities, True))

    @property
    def platform(self) -> str | None:
        return _PLATFORMS.get(self.cloud)

    def is_at(self, url: str) -> bool:
        """Whether the URL's host is certainly of this kind."""
        return _match(self.hosts, url) is not None

    def region_of(self, url: str) -> str | None:
        if found := _match(self.hosts, url):
            return found.groupdict().get("region", "global" if self.cloud == "vertex" else None)
        return None


@lru_cache(maxsize=1024)
def _match(hosts: tuple[str, ...], url: str) -> re.Match[str] | None:
    host = (urlsplit(url).hostname or "").removesuffix(".")
    for each in hosts:
        pieces = re.split(r"(\{\w+\})", each.lower())
        pattern = "".join(_HOST_PARTS.get(piece) or re.escape(piece) for piece in pieces)
        if found := re.fullmatch(pattern, host):
            return found
    return None


def load_table(name: str) -> Json:
    return tomllib.loads(files("anthropic_plugins").joinpath(name).read_text("utf-8"))


@cache
def built_in() -> dict[str, Profile]:
    return _with(load_table("endpoints/profiles.toml"), {})


def check_profiles(defined: dict[str, Json]) -> dict[str, Json]:
    _with(defined, built_in())
    return defined


def check_capabilities(given: dict[str, bool]) -> dict[str, bool]:
    """A name that is like none of ours may be another plugin's."""
    for name in given.keys() - _CAPABILITIES:
        # Alike beginnings would make any new server tool look like a slip.
        cutoff = 0.9 if "." in name else 0.8
        if near := get_close_matches(name.strip().lower(), _CAPABILITIES, 1, cutoff):
            raise ValueError(f"there is no capability {name!r}. The nearest is {near[0]!r}")
    return given


def profile_of(config: Config) -> Profile:
    defined = dumps(config["profiles"]) if config["profiles"] else None
    return choose(config["profile"], config["base_url"], defined)


@lru_cache(maxsize=256)
def choose(name: str | None, url: str, defined: bytes | None) -> Profile:
    known = _with(loads(defined), built_in()) if defined else built_in()
    if name:
        if name not in known:
            raise ConfigError(f"There is no profile {name!r}. {suggest(name, known)}")
        return known[name]
    # A user's profiles come last, and beat the built-in ones. A host says more than a port.
    profiles = list(reversed(known.values()))
    port = urlsplit(url).port or 0
    by_host = (each for each in profiles if each.hosts and _match(each.hosts, url))
    by_port = (each for each in profiles if each.port == port)
    return next(by_host, None) or next(by_port, known["generic"])


def recognize(config: Config, models: list[Json]) -> None:
    """Settle the profile by the endpoint's list of models, if nothing else has."""
    if not config["profile"] and profile_of(config).name == "generic":
        owners = {model.get("owned_by") for model in models} - {None}
        config["profile"] = next(
            (p.name for p in built_in().values() if p.listed_owner in owners), None
        )


def capabilities_of(config: Config, model: Json) -> dict[str, bool]:
    """The setting beats the model's descriptor, and that beats the profile."""
    known = {*profile_of(config).capabilities, *model.get("tags", ())} - {*model.get("lacks", ())}
    return dict.fromkeys(known, True) | dict(config["capabilities"] or {})


def signer_of(config: Config) -> str:
    return profile_of(config).signer or str(config["base_url"])


def _with(defined: dict[str, Json], base: dict[str, Profile]) -> dict[str, Profile]:
    known = dict(base)
    for name, row in defined.items():
        known[name] = _build(name, row, known)
    return known


def _build(name: str, row: Json, known: dict[str, Profile]) -> Profile:
    own = dict(row)
    parent = msgspec.convert(own.pop("extends", name if name in known else None), str | None)
    if parent is not None and parent not in known:
        raise ValueError(
            f"{name} extends {parent!r}, which is no profile. {suggest(parent, known)}"
        )
    inherited = msgspec.structs.asdict(known[parent]) if parent else {}
    if parent != name:
        inherited |= {"hosts": (), "port": None, "listed_owner": None}
    return msgspec.convert({**inherited, **own, "name": name}, Profile)
