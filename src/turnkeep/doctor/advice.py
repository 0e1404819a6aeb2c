"""The findings as a preset for config.toml."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import tomlkit

from turnkeep.doctor.subject import Subject
from turnkeep.util.jsonio import Json

_GENERIC = "generic"


def preset(subject: Subject) -> str:
    """It holds no key. A built-in profile is preferred, since it knows more than probes can."""
    config, origin = subject.agent.config, subject.kept["plain"].meta()["origin"]
    profile = (subject.kind or _GENERIC) if origin["profile"] == _GENERIC else origin["profile"]
    host = re.sub(r"\W+", "-", urlsplit(config["base_url"]).hostname or "")
    name = "local" if config["local"] else host if profile == _GENERIC else profile
    settings: Json = {}
    if not config["local"]:
        settings = {"base_url": config["base_url"], "model": origin["model"], "profile": profile}
    settings = _given(subject) | settings | subject.advised
    needed = {k: v for k, v in subject.traits.items() if k == "requires_message_stop"}
    tables: Json = {"presets": {name: settings}}
    if traits := subject.traits if profile == _GENERIC else needed:
        settings["profile"] = f"my-{name}"
        tables["profiles"] = {f"my-{name}": {"extends": profile, **traits}}
    text = tomlkit.dumps(tables)
    if config["api_key"] and not config["api_key_env"]:
        text = text.replace("]\n", ']\n# api_key_env = "THE_VARIABLE_THAT_HOLDS_YOUR_KEY"\n', 1)
    return f"# Use it with --preset {name}\n{text}"


def _given(subject: Subject) -> Json:
    """The user's own settings for this endpoint, as far as a preset can hold them."""
    config, known, given = subject.agent.config, subject.agent.settings, {}
    for key, value in config.items():
        is_general = config.sources[key] in ("default", "config.toml") and not known[key].bound_to
        if not (is_general or known[key].secret or key == "preset"):
            with suppress(TypeError, ValueError):  # TOML has no null.
                given[key] = tomlkit.item(value).unwrap()
    return given
