"""The gateway's settings: flags, then `[gateway]` in config.toml, then the environment."""

import os
import re
import secrets
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from turnkeep.core import config_file, paths
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Name, Positive
from turnkeep.util.jsonio import Json

KEY_VARIABLE = "TURNKEEP_GATEWAY_KEY"
UPSTREAM_KEY_VARIABLE = "TURNKEEP_UPSTREAM_KEY"
DEFAULT = "default"
"""The upstream that takes the model names which no alias covers."""

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "accept-encoding")
_OWN_FIELDS = ("model", "messages", "tools", "stream", "max_tokens", "max_completion_tokens", "n")

Dialect = Literal[
    "vllm", "sglang", "llama.cpp", "ollama", "openrouter", "deepseek", "mistral", "gemini"
]
_Table = TypeVar("_Table", bound=Struct)


class Options(Struct, frozen=True):
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8787
    workers: Annotated[int, Meta(gt=0, le=256)] = 1
    vendor: str = "turnkeep"
    tolerate: bool = False
    max_requests: Positive = 1024
    max_body_mib: Positive = 32
    timeout: Annotated[float, Meta(gt=0, le=86400)] = 600.0
    drain_seconds: Annotated[int, Meta(ge=0, le=86400)] = 25

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9-]{1,40}", self.vendor):
            raise ValueError("`vendor` goes into header names: use ASCII letters, digits and `-`")


class Upstream(Struct, frozen=True):
    url: str
    key: Secret | None = None
    headers: dict[str, Secret] = {}
    proxy: str | None = None
    dialect: Dialect | None = None
    reasoning_field: Literal["both", "reasoning", "reasoning_content"] = "both"
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"


class _Model(Struct, frozen=True, kw_only=True):
    model: Name | None = None
    """The upstream's name for the model. None passes on the client's."""
    context_window: Positive | None = None
    max_tokens: Positive | None = None
    extra_body: Json = {}
    fallbacks: tuple[Name, ...] = ()
    takes_pdfs: bool = False


class _Alias(_Model, frozen=True):
    upstream: Name | None = None


class Route(_Model, frozen=True):
    upstream: Upstream
    name: str | None = None
    """For a fallback: the name that it is listed by, which stands for the client's."""


@dataclass(frozen=True, slots=True)
class Settings:
    options: Options
    keys: dict[str, Secret]
    """The clients' keys by name."""
    is_key_generated: bool
    aliases: dict[str, Route]
    default: Upstream | None

    def alias(self, model: str) -> Route | None:
        patterns = (each for each in self.aliases if "*" in each and fnmatchcase(model, each))
        return self.aliases.get(model) or self.aliases.get(next(patterns, model))

    def route(self, model: str) -> Route | None:
        return self.alias(model) or (Route(self.default) if self.default else None)


def load(flags: Json) -> Settings:
    """`flags` holds options by name, and `key`, `upstream` and `upstream_key`. None is unset."""
    flags = {name: value for name, value in flags.items() if value is not None}
    where = f"[gateway] in {paths.config_file()}"
    table = _own_table(where)
    upstream_tables = _table(table.pop("upstreams", {}), f"upstreams of {where}")
    alias_tables = _table(table.pop("models", {}), f"models of {where}")
    keys = _named_keys(table.pop("keys", {}), f"keys of {where}")

    if "key" in flags:
        table = {name: value for name, value in table.items() if name not in ("key", "key_env")}
    key = _take_key(flags, "--key") or _take_key(table, where) or _key_in(KEY_VARIABLE)
    if key and (DEFAULT in keys or key in keys.values()):
        raise ConfigError(
            f"In {where}: `key` has the name {DEFAULT!r}, and keys repeats it. Remove one."
        )
    keys |= {DEFAULT: key} if key else {}

    upstreams = {}
    if from_flags := _flag_upstream(flags):
        upstream_tables.pop(DEFAULT, None)  # Whole, so that its key does not go to another URL.
        upstreams[DEFAULT] = from_flags
    for name, values in upstream_tables.items():
        upstreams[name] = _upstream(values, f"upstream {name!r} of {where}")
    if not upstreams:
        raise ConfigError(
            "There is no upstream. Try: turnkeep serve --upstream http://localhost:11434/v1"
        )

    _convert(table, Options, where, also=("key", "key_env", "keys", "upstreams", "models"))
    aliases = {
        name: _route(values, upstreams, f"model {name!r} of {where}")
        for name, values in alias_tables.items()
    }
    settings = Settings(
        options=_convert(table | flags, Options, "the flags"),
        keys=keys or {DEFAULT: Secret(f"tk-{secrets.token_urlsafe(32)}")},
        is_key_generated=not keys,
        aliases=aliases,
        default=upstreams.get(DEFAULT) if aliases else _implied(upstreams, where),
    )
    for name, route in aliases.items():
        for fallback in route.fallbacks:
            if "*" in fallback or not settings.route(fallback):
                raise ConfigError(
                    f"In model {name!r} of {where}: the fallback {fallback!r} is no model's name. "
                    f"{suggest(fallback, aliases)}"
                )
    return settings


def _named_keys(values: Any, where: str) -> dict[str, Secret]:
    keys = {}
    for name, value in _table(values, where).items():
        table = dict(value) if isinstance(value, dict) else {"key": value}
        key = _take_key(table, f"key {name!r} in the {where}")
        if key is None or table:
            raise ConfigError(
                f'In {where}: write {name} = "KEY", or {name} = {{ key_env = "VARIABLE" }}.'
            )
        keys[name] = key
    if len(set(keys.values())) < len(keys):
        raise ConfigError(f"In {where}: two names have the same key. Give each its own.")
    return keys


def _own_table(where: str) -> Json:
    document = config_file.parse()
    for name in document:
        if name != "gateway" and name.lower() in ("gateway", "gateways"):
            raise ConfigError(f"In {paths.config_file()}: write [gateway], not [{name}].")
    return _table(document.get("gateway", {}), where)


def _flag_upstream(flags: Json) -> Upstream | None:
    url, key = flags.pop("upstream", None), flags.pop("upstream_key", None)
    if url is None:
        if key is not None:
            raise ConfigError("--upstream-key belongs to --upstream. Give both.")
        return None
    secret = _key_in(UPSTREAM_KEY_VARIABLE) if key is None else _key(key, "--upstream-key")
    return Upstream(_url(url, "--upstream"), secret)


def _upstream(values: Any, where: str) -> Upstream:
    table = _table({"url": values} if isinstance(values, str) else values, where)
    key = _take_key(table, where)
    headers = _headers(table.pop("headers", {}), f"headers of {where}")
    upstream = _convert(table, Upstream, where, also=("key_env",))
    if upstream.proxy is not None and not upstream.proxy.startswith(("http://", "https://")):
        raise ConfigError(f"In {where}: write the proxy like http://localhost:3128.")
    url = _url(upstream.url, where)
    return msgspec.structs.replace(upstream, url=url, key=key, headers=headers)


def _headers(values: Any, where: str) -> dict[str, Secret]:
    """Any of them may hold a credential."""
    headers = {}
    for name, value in _table(values, where).items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OWN_HEADERS:
            raise ConfigError(f"In {where}: {name!r} is not a header that can be set.")
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]+", value):
            raise ConfigError(
                f"In {where}: the value of {name} must be one line of ASCII, in quotes."
            )
        headers[name.lower()] = Secret(value)
    return headers


def _route(values: Any, upstreams: dict[str, Upstream], where: str) -> Route:
    table = _table({"model": values} if isinstance(values, str) else values, where)
    # TOML reads a bare `qwen2.5` as the key `5` in a table `qwen2`.
    if any(
        name[:1].isdigit() or (isinstance(value, dict) and not name.startswith("extra"))
        for name, value in table.items()
    ):
        raise ConfigError(f"In {where}: a name with a dot in it needs quotes around it.")
    alias = _convert(table, _Alias, where)
    if alias.upstream is not None and alias.upstream not in upstreams:
        hint = suggest(alias.upstream, upstreams)
        raise ConfigError(f"In {where}: there is no upstream {alias.upstream!r}. {hint}")
    if own := [name for name in _OWN_FIELDS if name in alias.extra_body]:
        raise ConfigError(
            f"In {where}: the gateway sets {own[0]} itself. Take it out of extra_body."
        )
    upstream = upstreams[alias.upstream] if alias.upstream else _implied(upstreams, where)
    fields: Json = msgspec.structs.asdict(alias) | {"upstream": upstream}
    return Route(**fields)


def _implied(upstreams: dict[str, Upstream], where: str) -> Upstream:
    if DEFAULT not in upstreams and len(upstreams) > 1:
        raise ConfigError(
            f"In {where}: there are several upstreams. List each model with its upstream under "
            f"[gateway.models], or name one upstream {DEFAULT!r}."
        )
    return upstreams.get(DEFAULT) or next(iter(upstreams.values()))


def _url(text: str, where: str) -> str:
    url = text.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    # The URL is not quoted in these messages, as it may hold a password.
    if not is_url or re.search(r"\s", url):
        raise ConfigError(f"In {where}: write the URL like http://localhost:11434/v1.")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ConfigError(f"In {where}: the URL takes no user, password or query. Give a key.")
    if not parts.path or parts.path.endswith("/chat/completions"):
        raise ConfigError(
            f"In {where}: the URL must end where /chat/completions begins, usually in /v1."
        )
    return url


def _take_key(table: Json, where: str) -> Secret | None:
    key, variable = table.pop("key", None), table.pop("key_env", None)
    if variable is None:
        return None if key is None else _key(key, where)
    if key is not None:
        raise ConfigError(f"In {where}: give key or key_env, not both.")
    if found := _key_in(str(variable)):
        return found
    # Not named, since people put the key itself here.
    raise ConfigError(f"In {where}: the variable that key_env names is not set.")


def _key_in(variable: str) -> Secret | None:
    return _key(os.environ[variable], variable) if os.environ.get(variable) else None


def _key(value: Any, where: str) -> Secret:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value.strip()):
        raise ConfigError(f"In {where}: a key is ASCII text without spaces, and is not empty.")
    return Secret(value.strip())


def _table(values: Any, where: str) -> Json:
    if not isinstance(values, dict):
        raise ConfigError(f"In {where}: expected a table of names and values.")
    return dict(values)


def _convert(table: Json, kind: type[_Table], where: str, also: tuple[str, ...] = ()) -> _Table:
    for name in table:
        if name not in kind.__struct_fields__:
            hint = suggest(name, (*kind.__struct_fields__, *also))
            raise ConfigError(f"In {where}: there is no setting {name!r}. {hint}")
    try:
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"In {where}: {str(error).replace('`$.', '`')}.") from None
