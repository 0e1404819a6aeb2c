"""What the Files and the Batches API share: requests with retries, and answers of a known shape."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.transport import sdk_loader
from turnkeep.core.endpoints import retrying
from turnkeep.core.errors import ConfigError, ProtocolError
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import clean

T = TypeVar("T")

_ID = re.compile(r"[\w-]{1,200}", re.ASCII)


class Resource:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._endpoint = Endpoint.of(config)
        self._timeout: float = config["timeout"]

    async def _json(self, shape: type[T], path: str, *, once: bool = False, **options: Any) -> T:
        async def ask() -> Any:
            from anthropic_plugins.transport import calls

            return await calls.request_json(self._endpoint, path, self._timeout, **options)

        return shaped(await self._retrying(ask, once=once), shape)

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], *, once: bool = False) -> T:
        """With `once`, it is tried again only if the endpoint surely did nothing."""
        await sdk_loader.load()
        return await retrying(
            attempt, self._config["max_retries"], lambda e: not once or e.status in (429, 529)
        )


def shaped(answer: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(clean(answer), shape)
    except ValueError:
        pass
    raise ProtocolError("The endpoint's answer is not what that API gives. Check base_url.")


def checked_id(given: str) -> str:
    """An id becomes part of a URL, and a model may have written it."""
    if not (isinstance(given, str) and _ID.fullmatch(given)):
        raise ConfigError("That is no id: one has only letters, digits, _ and -.")
    return given
