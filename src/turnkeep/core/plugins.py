"""The plugin contract. A plugin is a class named in the `turnkeep.plugins` entry-point group.

One instance serves every request of an agent, so whatever belongs to a request lives in its
`RequestState`. Of an extension's hooks, only `load` may do I/O.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from turnkeep.core import ui
from turnkeep.core.endpoints import complete_key
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, Event, ReasoningEvent, TextEvent
from turnkeep.core.interop import ArgumentRepair
from turnkeep.core.messages import Draft, Native
from turnkeep.core.request import Model as Model
from turnkeep.core.request import RequestState as RequestState
from turnkeep.core.services import BatchService, FileService
from turnkeep.core.settings import Config, Setting
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json


class Plugin:
    """What providers and extensions have in common."""

    name: ClassVar[str]
    """Its name in `provider` or `disabled_extensions`."""
    settings: ClassVar[tuple[Setting, ...]] = ()
    tags: ClassVar[frozenset[str]] = frozenset()
    """Tags that are in force whenever this plugin is active."""
    argument_repairs: ClassVar[tuple[ArgumentRepair, ...]] = ()
    """Functions from the text of a call's broken arguments to their object, or to None."""

    def complete_config(self, config: Config) -> None:
        """Check the configuration as a whole, and fill in what follows from it."""

    def get_tags(self, config: Config, model: Model) -> Iterable[str]:
        """Tags that depend on the settings or the model."""
        return self.tags

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        """By default, an ordinary element for each setting that has a label."""
        return ui.elements(self.settings)

    def amend(self, state: RequestState) -> Iterable[Json]:
        """Amendments that the request is known to need (see `recover`). Called before `prepare`."""
        return ()

    def prepare(self, state: RequestState) -> None:
        """Shape the request. Raise ConfigError for one that the model would refuse."""

    def can_enforce(self, schema: Json, tags: frozenset[str]) -> bool:
        """Whether `prepare` would hold the answer to `features["output_schema"]`, were it this."""
        return False

    def sanitize(self, meta: Json) -> None:
        """Take from an imported reply of an unfinished turn whatever a resume must not trust."""

    def read_asset(self, native: Native, wanted: str) -> bytes | None:
        """The bytes of one of the `attachments` that `from_native` lists for this message."""
        return None

    def account(self, state: RequestState, usage: Usage) -> Usage:
        """Add what this plugin knows of one try's usage, from `raw_usage` if there is any.

        A try that broke off comes with the host's estimate, which stands for what is not known.
        """
        return usage

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        """An amendment under which the failed request is worth sending again.

        It has a `type`, and a `notice` for the user. It is stored only if that request gets a
        reply, and not even then if it has `"lasting": False`. One that lasts gets `made_at`, the
        id of the latest entry. With `"instead": True`, it replaces the guesses made before it.
        """
        return None


class Extension(Plugin):
    """Active for a request when all its `required_tags` are in force."""

    required_tags: ClassVar[frozenset[str]] = frozenset()
    events: ClassVar[frozenset[str]] = frozenset()
    """The types of native event, or of delta, that `on_event` wants."""

    def get_models(self, config: Config, models: list[Model]) -> list[Model]:
        """The descriptors, with what this extension knows added to copies of them."""
        return models

    async def load(self, config: Config) -> None:
        """Load, off the event loop, what the other hooks need. Awaited once a turn."""

    def to_native(self, message: Draft, native: Native) -> None:
        """Add to the provider's conversion of a core message. With media, it runs in a thread."""

    def get_events(self, state: RequestState) -> frozenset[str]:
        """Which events it wants of this request. Each costs a call for every delta of its type."""
        return self.events

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        """What a reader of the stream should see of this event. Not called when nobody reads."""
        return ()

    def finalize(self, state: RequestState) -> None:
        """Complete the accumulator, once the whole reply has arrived."""

    def from_native(self, native: Native, message: Draft) -> None:
        """Add to the core view of a stored message. Called whether it is active or not."""


class Provider(Plugin, ABC):
    """Speaks to one kind of endpoint. It must work with no extension at all."""

    applies_removals: ClassVar[bool] = False
    """Whether it leaves removed assets out itself. If not, the host rewrites their entries."""

    def complete_config(self, config: Config) -> None:
        complete_key(config)

    def environment(self, variables: Mapping[str, str]) -> Json:
        """The settings that environment variables give."""
        return {}

    def check_ready(self, config: Config) -> None:
        """Raise ConfigError if no request could be made at all, as without a key."""

    @abstractmethod
    async def get_models(self, config: Config) -> list[Model]:
        """The endpoint's models, or `[]` if they cannot be listed."""

    @abstractmethod
    async def get_model(self, config: Config) -> Model:
        """The descriptor of the configured model. It must not hold a prompt up for long."""

    def select_model(self, config: Config, models: list[Model]) -> Model:
        """The configured model's descriptor among these, or a bare one."""
        wanted = config.get("model") or ""
        return next((model for model in models if model["id"] == wanted), {"id": wanted})

    @abstractmethod
    def origin(self, config: Config) -> Json:
        """What a reply records of where it came from."""

    @abstractmethod
    def is_content(self, value: Any) -> bool:
        """Whether a tool's return value is native content, and not data to write as JSON."""

    def cut_content(self, blocks: list[Native], cut: Callable[[str], str]) -> None:
        """Pass each text in a tool's native content through `cut`, in place."""

    @abstractmethod
    def to_native(self, message: Draft) -> Native: ...

    @abstractmethod
    def from_native(self, native: Native) -> Draft: ...

    def replay(self, reply: Native) -> Sequence[TextEvent | ReasoningEvent] | None:
        """A stored reply's text and reasoning, as streamed. None leaves it to the view."""
        return None

    def can_end_with(self, reply: Native) -> bool:
        """Whether a history that is cut after this reply leaves nothing of it hanging."""
        return not reply["_metadata"].get("continues")

    @abstractmethod
    def split_native(self, native: Native) -> list[Native]:
        """Check a message made elsewhere, and give each tool result a message of its own."""

    @abstractmethod
    async def send(
        self, state: RequestState, extensions: Sequence[Extension], emit: Emit | None
    ) -> None:
        """Make the request and fill the accumulator, with partial output if it raises.

        Its `_metadata` gets the provider's keys of `records.ReplyMeta`, and perhaps `usage`.
        """

    async def count_tokens(self, state: RequestState) -> int | None:
        """The endpoint's own count of the prepared request's input, if it gives one."""
        return None

    def files(self, config: Config) -> FileService:
        raise ConfigError(f"The provider {self.name} stores no files.")

    def batches(self, config: Config) -> BatchService:
        raise ConfigError(f"The provider {self.name} has no batches. Leave out batch.")

    def checks(self) -> Any:
        """A `turnkeep.doctor.Checks`, in place of the probes that fit any provider."""

    async def warm_up(self) -> None:
        """Do now whatever would otherwise delay the first request. It sends nothing."""

    async def aclose(self) -> None:
        """Close the connections. The provider stays usable."""
