"""A session's mode, model and effort, as an editor's selectors."""

from typing import Any, cast

from acp import schema

from turnkeep import ConfigError
from turnkeep.acp.conversation import Opened
from turnkeep.core.errors import suggest
from turnkeep.toolsets import Mode
from turnkeep.util.jsonio import Json

_DEFAULT = "default"
_CATEGORIES = {"model": "model", "effort": "thought_level"}
_MODES = [
    schema.SessionMode(id="ask", name="Ask", description="Ask before each change."),
    schema.SessionMode(id="auto", name="Auto", description="Work unasked, in a sandbox."),
    schema.SessionMode(id="read-only", name="Read-only", description="Change nothing."),
]


def modes(opened: Opened) -> schema.SessionModeState:
    return schema.SessionModeState(current_mode_id=opened.workspace.mode, available_modes=_MODES)


async def options(opened: Opened) -> list[Any]:
    found = [_select("mode", "Mode", "mode", opened.workspace.mode, {m.id: m.name for m in _MODES})]
    for name, element in (await _elements(opened)).items():
        current = str(element.get("value") or _DEFAULT)
        labels = {str(each["value"]): each["label"] for each in element.get("options", ())}
        labels |= {_DEFAULT: "Default"} if name == "effort" else {}
        labels.setdefault(current, current)
        found.append(_select(name, element["label"], _CATEGORIES[name], current, labels))
    return found


async def change(opened: Opened, name: str, value: str | bool) -> None:
    """The model and the effort are stored with the session. The mode never is."""
    if name == "mode":
        opened.workspace.mode = cast(Mode, value)
        if opened.mcp:
            opened.mcp.read_only = value == "read-only"
        return
    elements = await _elements(opened)
    if not (element := elements.get(name)):
        raise ConfigError(
            f"This session has no option {name!r}. {suggest(name, ['mode', *elements])}"
        )
    offered = [_DEFAULT, *(each["value"] for each in element.get("options", ()))]
    if value not in offered and "custom_value" not in element:
        raise ConfigError(f"This model has no {name} {value!r}. {suggest(str(value), offered)}")
    await opened.session.aconfigure(**{element["key"]: None if value == _DEFAULT else value})


async def _elements(opened: Opened) -> dict[str, Json]:
    """Each provider has its own name for the effort, which an editor need not know."""
    drawn = await opened.session.aui_elements()
    return {
        name: each
        for name in _CATEGORIES
        for each in drawn
        if each["key"] == name or (name == "effort" and each["key"].endswith("_effort"))
    }


def _select(
    name: str, label: str, category: str, current: str, labels: dict[str, str]
) -> schema.SessionConfigOptionSelect:
    choices = [schema.SessionConfigSelectOption(value=v, name=text) for v, text in labels.items()]
    return schema.SessionConfigOptionSelect(
        id=name, name=label, category=category, current_value=current, options=choices
    )
