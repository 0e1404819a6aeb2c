"""One request, as plugins see it."""

from collections.abc import Callable
from typing import NamedTuple, NotRequired, TypedDict

from turnkeep.core.errors import ConfigError, ProviderError, suggest
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import History
from turnkeep.core.interop import ToolInterop
from turnkeep.core.messages import Native
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json

Model = Json
"""A model descriptor. It has an `id`, and `tags` if anything is known of its capabilities."""


class Request(TypedDict):
    url: str
    payload: Json
    """The body. Its messages are shared between requests: replace one, never change it."""
    headers: dict[str, str]
    betas: list[str]
    timeout: float


class BrokenTry(NamedTuple):
    raw_usage: Json | None
    output_size: int
    """How many characters had arrived. With any, the host decides whether to ask again."""


def may_be_billed(error: BaseException) -> bool:
    """Of a try that ended before its reply began. Refusals and failures to connect are free."""
    if isinstance(error, ProviderError):
        return error.category == "timeout" and error.status is None
    return not isinstance(error, Exception)


class RequestState(TypedDict):
    """One request, as a plain mapping. Plugins may add keys, and keep those they do not know."""

    request_id: str
    config: Config
    model: Model
    capabilities: dict[str, bool]
    """The tags in force."""
    history: History
    """Every entry in it is in this provider's format."""
    inherited: int
    """How many of the history's entries were there before this turn began or resumed."""
    amendments: list[Json]
    """The stored amendments, then those on trial in this request."""
    tool_choice: str | Json | None
    tool_interop: ToolInterop
    request: Request
    accumulator: Native
    """The reply. All that it holds after `finalize` is stored."""
    raw_usage: Json | None
    broken: list[BrokenTry]
    """The provider adds each try that may be billed, though it gave no reply."""
    listen: NotRequired[Callable[[Emit], object]]
    """A provider with no `emit` may set it. It emits what has arrived, and then what follows."""
    notices: list[NoticeEvent]
    features: Json
    """What the host says of this request (`records.Features`), and each plugin's own state."""
    cache: Json
    """Whatever a plugin derives from this session's history. It may be emptied at any time."""


def is_forced(tool_choice: str | Json | None) -> bool:
    kind = tool_choice.get("type") if isinstance(tool_choice, dict) else tool_choice
    return kind not in (None, "auto", "none")


def is_new(amendment: Json, state: RequestState) -> bool:
    """Whether the request was not yet under this amendment, whenever that was made."""
    undated = amendment | {"made_at": None}
    return all(each | {"made_at": None} != undated for each in state["amendments"])


def checked_tool_choice(state: RequestState) -> Json | None:
    """With a `type`: `auto`, `any`, `none`, or `tool` and its `name`."""
    given = state["tool_choice"]
    if given is None:
        return None
    if isinstance(given, dict):
        choice = {"type": "auto", **given}
    elif given in ("auto", "any", "none"):
        choice = {"type": given}
    else:
        choice = {"type": "tool", "name": given}
    if choice["type"] in ("any", "tool"):
        names = [tool["name"] for tool in state["history"].tools]
        if not names or choice.get("name", names[0]) not in names:
            name = str(choice.get("name", "any"))
            raise ConfigError(
                f"tool_choice is {name!r}, but there is no such tool. {suggest(name, names)}"
            )
    return choice
