"""The findings as a preset for config.toml."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import tomlkit

from turnkeep.doctor.subject import Subject
from turnkeep.util.jsonio import Json


def preset(subject: Subject) -> str:
    """It holds no key."""
    config, name = subject.agent.config, "local"
    settings = _given(subject)
    if not config.get("local"):
        host = urlsplit(config.get("base_url") or "").hostname or config["provider"]
        name = re.sub(r"\W+", "-", host)
        place = {"base_url": config.get("base_url"), "model": subject.model}
        settings |= {key: value for key, value in place.items() if value and key in config}
    tables = subject.tables(name, settings | subject.advised)
    [name] = tables["presets"]
    text = tomlkit.dumps(tables)
    if config.get("api_key") and not config.get("api_key_env"):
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
