"""What a provider may offer beside messages: stored files, and requests answered in batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypedDict

from turnkeep.core.attachments import Attachment, RemoteFile
from turnkeep.core.errors import ProviderError
from turnkeep.core.request import RequestState
from turnkeep.util.jsonio import Json


class FileInfo(TypedDict):
    """A file that an endpoint keeps."""

    id: str
    name: str
    media_type: str
    size: int
    created: str
    expires: str | None
    downloadable: bool


class FileService(ABC):
    """The files that one credential has at one endpoint."""

    @abstractmethod
    async def upload(self, attachment: Attachment) -> RemoteFile:
        """Content that the endpoint still holds from an earlier upload is not sent again."""

    @abstractmethod
    async def list(self) -> list[FileInfo]: ...

    @abstractmethod
    async def download(self, file_id: str) -> bytes: ...

    @abstractmethod
    async def delete(self, file_id: str) -> None: ...


@dataclass(frozen=True, slots=True)
class BatchRequest:
    body: bytes = field(repr=False)
    betas: tuple[str, ...] = ()


class BatchService(ABC):
    """Requests are handed in together, by id, and their results are fetched hours later."""

    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]

    @abstractmethod
    def request(self, state: RequestState) -> BatchRequest:
        """What `Provider.send` would send."""

    @abstractmethod
    async def submit(self, requests: Mapping[str, BatchRequest]) -> str:
        """The new batch's id. It is never sent twice: after an error with no status, see `find`."""

    @abstractmethod
    async def find(self, size: int, submitted: float) -> list[str]:
        """The batches that may be the one of this size and time, whose id never arrived."""

    @abstractmethod
    async def results(self, batch_id: str) -> dict[str, Json | ProviderError] | None:
        """Each request's reply or error. None while the batch is still being worked on."""

    @abstractmethod
    def accept(self, state: RequestState, reply: Json) -> None:
        """Fill the accumulator from one of the results, as `Provider.send` would."""

    @abstractmethod
    async def cancel(self, batch_id: str) -> None: ...
