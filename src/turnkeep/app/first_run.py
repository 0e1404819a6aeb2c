"""Choosing where requests go, and saving that as the default preset."""

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

from turnkeep import ConfigError, save_settings
from turnkeep.app.chat import Chat
from turnkeep.app.dialogs import Choice, Picker, Question, among
from turnkeep.app.elements import Element

Preset = tuple[str, dict[str, Any]]

# Whatever says where requests go, and with which key. A new choice replaces them all.
_UNSET = dict.fromkeys(("base_url", "api_key", "api_key_env", "profile", "local", "model"))
_KEY_NOTE = "It is saved in config.toml, which only you can read."


async def offer_if_needed(app: Chat) -> None:
    try:
        app.session.check_ready()
    except ConfigError as error:
        sources = app.session.config.sources
        if any(sources.get(key, "default") != "default" for key in ("base_url", "api_key_env")):
            app.report(error, "Or choose again with /setup.")
        elif not await set_up(app):
            app.say("No model is set up yet. /setup asks again.", "warning")


async def set_up(app: Chat) -> bool:
    ways = [
        Choice(_with_a_key, "Claude", "with an Anthropic API key"),
        Choice(_with_a_server, "A server", "Ollama, llama-server or any compatible one"),
        Choice(_on_this_machine, "The local model", "small, no key; a download of 700 MB"),
    ]
    preset: Preset | None = None
    while preset is None:
        picker = Picker("Set up turnkeep", among(ways), note="Which model will you talk to?")
        if (way := await app.push_screen_wait(picker)) is None:
            return False
        preset = await way.value(app)
    name = preset[0]
    path = await asyncio.to_thread(save_settings, _UNSET | preset[1], name, make_default=True)
    app.agent = app.agent.derive(preset=name)
    await app.session.aconfigure(**_UNSET, preset=name)
    app.controls.reload()
    app.say(f"Saved as the preset {name!r} in {path}.")
    return True


async def _with_a_key(app: Chat) -> Preset | None:
    key = await _ask(app, "api_key", "API key", f"Paste your key. {_KEY_NOTE}")
    official = app.agent.settings["base_url"].default
    return ("claude", {"base_url": official, "api_key": key}) if key else None


async def _with_a_server(app: Chat) -> Preset | None:
    url = await _ask(app, "base_url", "Server", "Its address.", "http://localhost:11434")
    if not url:
        return None
    key = await _ask(app, "api_key", "API key", f"Leave it empty if there is none. {_KEY_NOTE}")
    if key is None:
        return None
    values = {"base_url": url, "api_key": key or None}
    app.activity.begin("Listing its models")
    try:
        elements = await app.agent.derive(preset=None, **values).session().aui_elements()
    finally:
        app.activity.end()
    models = next(Element(each) for each in elements if each.get("key") == "model")
    note = "" if models.fields["options"] else f"{url} lists no models. Is it running?"
    picker = Picker("Model", models.search, note=note, placeholder="Choose or type a model")
    if (model := await app.push_screen_wait(picker)) is None:
        return None
    return re.sub(r"\W+", "-", urlsplit(url).netloc).strip("-"), values | {"model": model.value}


async def _on_this_machine(_: Chat) -> Preset | None:
    return "local", {"local": True}


async def _ask(app: Chat, key: str, heading: str, note: str, value: str = "") -> str | None:
    setting = app.agent.settings[key]

    def check(text: str) -> object:
        return text and setting.check(text)

    question = Question(heading, note, value, is_secret=setting.secret, check=check)
    return await app.push_screen_wait(question)
