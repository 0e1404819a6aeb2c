"""A request to the model, as `wrap_request` hooks see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from turnkeep.core.converter import Converter
from turnkeep.core.history import History
from turnkeep.core.messages import Message
from turnkeep.core.records import ToolSpec
from turnkeep.core.settings import Config
from turnkeep.engine import views
from turnkeep.util.jsonio import Json, copy


@dataclass(frozen=True, repr=False)
class ModelRequest:
    """Every view is a copy, so nothing that a hook does to one reaches history."""

    in_force: Config
    model: str
    round: int
    internal: bool
    """turnkeep asks for its own ends, as for a summary."""
    _history: History
    _converter: Converter
    _configure: Callable[[Config, Json], Config] = field(compare=False)

    @cached_property
    def config(self) -> Config:
        """The settings in force, with what outer hooks gave to `proceed`."""
        return self.in_force.with_values({})

    @cached_property
    def messages(self) -> Sequence[Message]:
        return (*views.messages(self._history.entries, self._converter.fresh()),)

    @cached_property
    def new_messages(self) -> Sequence[Message]:
        """Those since the latest reply. They cost the same however long the history is."""
        history = self._history
        return (*views.tail(history, self._converter.fresh(), history.last_reply + 1),)

    @property
    def system(self) -> list[str]:
        setup = self._history.setup
        return [fragment["text"] for fragment in setup["system"]] if setup else []

    @property
    def tools(self) -> list[ToolSpec]:
        return list(copy(self._history.tools))

    def with_settings(self, settings: Mapping[str, object]) -> "ModelRequest":
        if not settings:
            return self
        config = self._configure(self.in_force, dict(settings))
        return replace(self, in_force=config, model=config["model"] or self.model)
