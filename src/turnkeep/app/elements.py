"""Reading a UI element: what to show of it, and how to ask for its next value."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnkeep.app.dialogs import Choice, among
from turnkeep.app.transcript.look import one_line
from turnkeep.app.wording import plain

# One cell wide in every terminal font, which emoji are not.
_ICONS = {
    "brain": "✻",
    "clock": "◷",
    "code": "λ",
    "cpu": "▣",
    "database": "≣",
    "dollar-sign": "$",
    "eye": "◉",
    "globe": "◍",
    "quote": "“",
    "scissors": "✂",
    "search": "◎",
    "settings": "◇",
    "sliders": "≡",
    "zap": "↯",
}


@dataclass(frozen=True)
class Element:
    fields: Mapping[str, Any]

    @property
    def key(self) -> str:
        return str(self.fields.get("key") or self.label)

    @property
    def label(self) -> str:
        return one_line(str(self.fields.get("label") or self.fields.get("key") or ""))

    @property
    def description(self) -> str:
        return one_line(str(self.fields.get("description") or ""))

    @property
    def icon(self) -> str:
        return _ICONS.get(str(self.fields.get("icon")), "◇")

    @property
    def value(self) -> Any:
        return self.fields.get("value")

    @property
    def is_setting(self) -> bool:
        return self.fields.get("ui_type") == "config"

    @property
    def is_list(self) -> bool:
        return bool(self.fields.get("options")) or "custom_value" in self.fields

    @property
    def rich_ui(self) -> Mapping[str, Any]:
        return self.fields.get("rich_ui") or {}

    @property
    def is_pinned_by_default(self) -> bool:
        in_composer = "composer" in self.rich_ui.get("placements", ())
        return in_composer and bool(self.rich_ui.get("default_pinned"))

    @property
    def compact(self) -> "Element":
        """As the composer shows it: a `rich_ui` has its own label, options and custom entry."""
        return Element({**self.fields, **self.rich_ui})

    @property
    def shown_value(self) -> str:
        if self.value is None:
            return one_line(str(self.fields.get("placeholder") or "Default"))
        if label := next((c.label for c in self._options() if c.value == self.value), None):
            return one_line(label)
        if isinstance(self.value, bool):
            return "On" if self.value else "Off"
        return one_line(self.typed_value)

    @property
    def typed_value(self) -> str:
        return "" if self.value is None else plain(self.value)

    def with_value(self, value: Any) -> "Element":
        return Element({**self.fields, "value": value})

    async def search(self, query: str) -> Sequence[Choice]:
        options, custom = self._options(), self.fields.get("custom_value") or {}
        if not custom.get("enabled"):
            return await among([*options, Choice(None, "Default")])(query)
        values = [option.value for option in options]
        if self.value is not None and self.value not in values:
            options.insert(0, Choice(self.value, self.typed_value))
        found = sorted(await among(options)(query), key=lambda choice: choice.value != query)
        is_new = query and query not in (*values, self.value)
        if is_new and re.search(custom.get("pattern") or "", query):
            label = str(custom.get("option_label") or "{value}")
            found.append(Choice(query, label.replace("{value}", query)))
        return found

    def _options(self) -> list[Choice]:
        choices = []
        for option in self.fields.get("options") or ():
            value = option["value"] if isinstance(option, Mapping) else option
            label = str(option.get("label") or value if isinstance(option, Mapping) else value)
            is_plain = label.lower() == str(value).replace("_", " ").lower()
            choices.append(Choice(value, label, "" if is_plain else str(value)))
        return choices
