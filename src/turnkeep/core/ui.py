"""UI elements: plain mappings from which any front end can draw a setting."""

from collections.abc import Iterable
from typing import Any

from msgspec import inspect

from turnkeep.core.endpoints import MODEL_PATTERN, SHARED
from turnkeep.core.settings import Setting
from turnkeep.util.jsonio import Json

_CONTROLS: dict[type, str] = {
    inspect.BoolType: "toggle",
    inspect.IntType: "number",
    inspect.FloatType: "number",
    inspect.LiteralType: "select",
    inspect.StrType: "text",
}


def options(values: Iterable[object]) -> list[Json]:
    return [{"value": each, "label": str(each).replace("_", " ").capitalize()} for each in values]


def element(setting: Setting, **fields: Any) -> Json:
    """The ordinary element of a setting, with `fields` laid over it."""
    drawn: Json = {
        "ui_type": "config",
        "type": _CONTROLS.get(type(setting.shape), "json"),
        "key": setting.key,
        "label": setting.label,
        "icon": setting.icon,
        "description": setting.description,
    }
    if setting.choices:
        drawn["options"] = options(setting.choices)
    return {**drawn, **fields}


def elements(settings: Iterable[Setting]) -> list[Json]:
    return [element(setting) for setting in settings if setting.label]


def composer_dropdown(drawn: Json, **fields: Any) -> Json:
    """The element with a `rich_ui` that repeats all that a pinned dropdown needs."""
    repeated: Json = {
        key: drawn[key] for key in ("options", "placeholder", "custom_value") if key in drawn
    }
    rich_ui: Json = {"kind": "dropdown", "label": drawn["label"], **repeated, **fields}
    return {**drawn, "rich_ui": {**rich_ui, "placements": ["composer"], "default_pinned": True}}


def model_dropdown(model: Json, models: list[Json]) -> Json:
    dropdown = element(
        SHARED["model"],
        type="dropdown",
        value=model["id"] or None,
        options=[{"value": each["id"], "label": each["display_name"]} for each in models],
        placeholder="Choose or type a model",
        custom_value={"enabled": True, "pattern": MODEL_PATTERN, "option_label": "Use {value}"},
    )
    return composer_dropdown(dropdown, show_label=False, searchable=True)
