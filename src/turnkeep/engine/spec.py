"""What an agent is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.core.records import Fragment, SetupMeta
from turnkeep.core.secrets import redact_content
from turnkeep.core.settings import Config
from turnkeep.engine.layers import Layers
from turnkeep.engine.model import Send
from turnkeep.engine.tasks import TurnTasks
from turnkeep.store.store import Store
from turnkeep.tools.executor import Approve, OnToolError
from turnkeep.tools.hooks import Hooks
from turnkeep.tools.output import Output
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import clean

System = str | Sequence[str | Mapping[str, Any]]


@dataclass(frozen=True, slots=True, repr=False)
class AgentSpec:
    layers: Layers
    store: Store | None = None
    tasks: TurnTasks = field(default_factory=TurnTasks)
    system: list[Fragment] | None = None
    """None leaves a session's stored system prompt as it is."""
    tools: Toolbox = field(default_factory=Toolbox)
    approve: Approve | None = None
    on_tool_error: OnToolError | None = None
    hooks: Hooks = field(default_factory=Hooks)
    output: Output | None = None
    name: str | None = None
    send: Send | None = None
    """Takes each request to the provider, for a job that paces or batches them."""

    def required_store(self) -> Store:
        if self.store is None:
            raise ConfigError(
                'A session with an id needs a store. Give the Agent store="sessions.db", '
                "or call session() with no id for one in memory."
            )
        return self.store

    def required_name(self) -> str:
        if self.name is None:
            raise ConfigError('Workers know an agent by its name. Give the Agent name="...".')
        return self.name

    def for_prompt(self, prompt: Entry | None) -> "AgentSpec":
        specs = prompt.meta.get("outside_tools") if prompt else None
        return replace(self, tools=self.tools.with_outside(specs)) if specs else self

    def setup_change(
        self, history: History, config: Config, tools: Toolbox | None = None
    ) -> list[Entry]:
        setup = self.setup(history.setup, config, tools)
        return [] if setup == history.setup else [Entry("setup", meta=setup)]

    def setup(
        self, stored: SetupMeta | None, config: Config, tools: Toolbox | None = None
    ) -> SetupMeta:
        """With no `tools`, what the toolsets gave last is taken to stand."""
        tools, kept = tools or self.tools, stored["system"] if stored else []
        added: list[Any] = [{"text": text, "source": "toolset"} for text in tools.instructions]
        if self.system is None:
            own = [each for each in kept if each.get("source") != "toolset"]
        else:
            own = redact_content(self.system, config.secrets)
        if stored and tools.toolsets:
            added = [each for each in kept if each.get("source") == "toolset"]
            return {
                "system": own + added,
                "tools": [t for t in stored["tools"] if t["name"] != OUTPUT_TOOL],
            }
        return {"system": own + redact_content(added, config.secrets), "tools": tools.specs}


def system_fragments(system: System | None) -> list[Fragment] | None:
    """Each fragment as a mapping with `text`. Its other keys are stored, and never sent."""
    if system is None:
        return None
    given = system if isinstance(system, list | tuple) else [system]
    fragments: list[Any] = [{"text": each} if isinstance(each, str) else each for each in given]
    try:
        if all(isinstance(each["text"], str) for each in fragments):
            return [clean(each) for each in fragments if each["text"].strip()]
    except (TypeError, KeyError, ValueError):
        pass
    raise ConfigError('system is a string, or a list of strings and {"text": ...} mappings.')
