"""Whether a stored answer is to the question that is asked now."""

import hashlib
import json

from turnkeep.core.config import Config
from turnkeep.core.history import History
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.core.secrets import redact_content
from turnkeep.engine.spec import AgentSpec
from turnkeep.util.jsonio import Json


def wanted_setup(runtime: AgentSpec, stored: Json | None, config: Config) -> Json:
    """An agent with no system prompt of its own keeps the stored one."""
    kept = stored["system"] if stored else []
    system = kept if runtime.system is None else redact_content(runtime.system, config.secrets)
    return {"system": system, "tools": runtime.tools.specs}


def settings_digest(runtime: AgentSpec, config: Config, schema: Json | None) -> str:
    """Of the settings that shape an answer. Defaults are left out, so new settings void nothing."""
    shaping = {
        key: config[key]
        for key, setting in runtime.registry.schema.settings.items()
        if config.sources[key] != "default"
        and not (setting.operational or setting.secret)
        and config[key] != setting.default
    }
    # Where no model is named, the endpoint chooses one.
    shaping["model"] = config.get("model") or config.get("base_url")
    return digest([shaping, schema])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def what_differs(
    history: History, start: int, runtime: AgentSpec, config: Config, schema: Json | None
) -> str | None:
    """What has changed since the turn at `start` was asked, apart from its prompt."""
    entries = history.entries
    end = next((at for at in range(start, len(entries)) if entries[at].kind == "reply"), None)
    stored = next((each.meta for each in reversed(entries[:end]) if each.kind == "setup"), None)
    if stored:
        wanted = wanted_setup(runtime, stored, config)
        if [each["text"] for each in wanted["system"]] != [e["text"] for e in stored["system"]]:
            return "system prompt"
        if wanted["tools"] != [each for each in stored["tools"] if each["name"] != OUTPUT_TOOL]:
            return "set of tools"
    model = end and entries[end].meta["origin"].get("model")
    if model and config.get("model") not in (None, model) and not config["local"]:
        return "model"
    settings = entries[start].meta.get("settings")
    if settings and settings != settings_digest(runtime, config, schema):
        return "model, output or setting"
    return None
