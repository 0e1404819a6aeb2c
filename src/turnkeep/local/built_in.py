"""Getting the built-in model: downloaded once, converted once, and kept in the cache folder."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from turnkeep.core import paths

REPOSITORY = "ibm-granite/granite-4.0-350m"
REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
_FILES = ("config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors")

Report = Callable[..., None]


def obtain(report: Report) -> Path:
    """The file appears whole or not at all, so an interrupted run is simply run again."""
    folder = paths.cache_folder() / "local"
    model = folder / f"granite-4.0-350m-{REVISION[:8]}-q8_0.gguf"
    if model.exists():
        return model
    folder.mkdir(parents=True, exist_ok=True)
    report(progress=f"Fetching {REPOSITORY} from Hugging Face (700 MB, once)")
    with FileLock(folder / "lock"):
        if not model.exists():
            from turnkeep.local.granite import write_gguf

            download, draft = folder / "download", folder / "draft.gguf"
            _download(download, report)
            report(progress="Converting the model (once)")
            write_gguf(download, draft)
            draft.replace(model)
            shutil.rmtree(download)
    return model


def _download(folder: Path, report: Report) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if (self.total or 0) > 10**8:
                words = f"Downloading {REPOSITORY}: {self.n // 10**6} of {self.total // 10**6} MB"
                report(progress=words, done=self.n, total=self.total)

    try:
        for name in _FILES:
            hf_hub_download(
                REPOSITORY, name, revision=REVISION, local_dir=folder, tqdm_class=Progress
            )
    except Exception as error:
        raise OSError(
            f"cannot download {REPOSITORY} ({type(error).__name__}). Check the network and the "
            f"space in {folder}, then run it again."
        ) from None
