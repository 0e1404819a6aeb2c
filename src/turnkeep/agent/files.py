"""`agent.files`: files that the endpoint keeps, so that they are sent only once."""

import builtins
import os
from dataclasses import replace

from turnkeep.core.attachments import RemoteFile, load
from turnkeep.core.errors import ConfigError
from turnkeep.core.services import FileInfo, FileService
from turnkeep.engine.layers import Layers
from turnkeep.util.sync_loop import wait_for
from turnkeep.util.threads import in_thread


class Files:
    """`agent.files`. It needs the capability `files`."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def upload(self, source: os.PathLike[str] | bytes, *, name: str | None = None) -> RemoteFile:
        """Something for `attachments=`. The same content gives the same file, and is sent once."""
        return wait_for(self.aupload(source, name=name))

    async def aupload(
        self, source: os.PathLike[str] | bytes, *, name: str | None = None
    ) -> RemoteFile:
        if isinstance(source, str):
            raise ConfigError("upload takes a pathlib.Path or bytes. For a file, write Path(name).")
        service, loaded = self._service(), await in_thread(load, source)
        return await service.upload(load(replace(loaded, name=name)) if name else loaded)

    def list(self) -> builtins.list[FileInfo]:
        """All that this credential can see, whoever uploaded them."""
        return wait_for(self.alist())

    async def alist(self) -> builtins.list[FileInfo]:
        return await self._service().list()

    def download(self, file: RemoteFile | str) -> bytes:
        """A file that a server tool made. The API does not give uploads back."""
        return wait_for(self.adownload(file))

    async def adownload(self, file: RemoteFile | str) -> bytes:
        return await self._service().download(_id_of(file))

    def delete(self, file: RemoteFile | str) -> None:
        wait_for(self.adelete(file))

    async def adelete(self, file: RemoteFile | str) -> None:
        await self._service().delete(_id_of(file))

    def _service(self) -> FileService:
        config = self._layers.config()
        if config["local"]:
            raise ConfigError("The local model keeps no files. Attach the path itself.")
        return self._layers.registry.provider(config["provider"]).files(config)


def _id_of(file: RemoteFile | str) -> str:
    return file.id if isinstance(file, RemoteFile) else file
