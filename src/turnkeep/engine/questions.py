"""Whether a stored answer is to the question that is asked now."""

from turnkeep.core import errors
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.core.settings import Config
from turnkeep.engine.spec import AgentSpec
from turnkeep.util.jsonio import Json, digest


def settings_digest(config: Config, schema: Json | None) -> str:
    """Of the settings that shape an answer. Defaults are left out, so new settings void nothing."""
    shaping = {
        key: config[key]
        for key, setting in config.settings.items()
        if config.sources[key] != "default"
        and not (setting.operational or setting.secret)
        and config[key] != setting.default
    }
    # Where no model is named, the endpoint chooses one.
    shaping["model"] = config.get("model") or config.get("base_url")
    return digest([shaping, schema])


def what_differs(
    history: History, start: int, spec: AgentSpec, config: Config, schema: Json | None
) -> str | None:
    """What has changed since the turn at `start` was asked, apart from its prompt."""
    entries = history.entries
    end = next((at for at in range(start, len(entries)) if entries[at].kind == "reply"), None)
    stored = next((each.meta for each in reversed(entries[:end]) if each.kind == "setup"), None)
    if stored:
        wanted = spec.for_prompt(entries[start]).setup(stored, config)
        if [each["text"] for each in wanted["system"]] != [e["text"] for e in stored["system"]]:
            return "system prompt"
        if wanted["tools"] != [each for each in stored["tools"] if each["name"] != OUTPUT_TOOL]:
            return "set of tools"
    model = end and entries[end].meta["origin"].get("model")
    if model and config.get("model") not in (None, model) and not config["local"]:
        return "model"
    settings = entries[start].meta.get("settings")
    if settings and settings != settings_digest(config, schema):
        return "model, output or setting"
    return None


def answered_turn(
    history: History, prompt: Entry, spec: AgentSpec, config: Config, schema: Json | None
) -> tuple[int, int | None] | None:
    """Where the finished turn with this prompt's idempotency key begins and ends."""
    if (key := prompt.meta.get("idempotency_key")) not in history.turn_by_key:
        return None
    start, entries = history.turn_by_key[key], history.entries
    if entries[start].message != prompt.message:
        raise _reused(key, "prompt")
    end = history.end_of_turn(start)
    last = entries[(end or len(entries)) - 1]
    was_refused = spec.hooks.turn and last.kind == "failure" and "error" in last.meta
    if end is None and (history.needs_reply or was_refused):
        return None
    if was_refused:
        raise errors.from_dict(last.meta["error"])
    if not any(entry.kind == "reply" for entry in entries[start:end]):
        del history.turn_by_key[key]  # It was cancelled unanswered, so it is asked afresh.
        return None
    if other := what_differs(history, start, spec, config, schema):
        raise _reused(key, other)
    return start, end


def _reused(key: str, what: str) -> ConfigError:
    return ConfigError(
        f"The idempotency_key {key!r} was used with another {what}, so its answer is not to this "
        "question. Give each question a key of its own."
    )
