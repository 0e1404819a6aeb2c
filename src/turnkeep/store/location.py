"""From the value of `store` to a database. No message repeats it, as it may hold a password."""

import os
import re

from turnkeep.core import paths, secret_files
from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import Secret
from turnkeep.store.database import Database
from turnkeep.store.sqlite import SQLite

_POSTGRES_URL = re.compile(r"\s*postgres(?:ql)?://(.*?)\s*", re.IGNORECASE | re.DOTALL)
# Another scheme, a URL that went through Path, or libpq's keywords: none is meant as a file name.
_NO_PATH = re.compile(r"://|^postgres(ql)?:|(^|\s)(host|dbname|password)=|\x00")


def database_at(location: str | os.PathLike[str]) -> Database:
    if location == "default":
        return SQLite(paths.data_folder() / "sessions.db")
    if isinstance(location, str) and (url := _POSTGRES_URL.fullmatch(location)):
        return _postgres(Secret(f"postgresql://{url[1]}"))
    if not isinstance(location, str | os.PathLike) or _NO_PATH.search(os.fsdecode(location)):
        raise ConfigError('store is the path of a SQLite file, a postgresql:// URL, or "default".')
    if location in ("", ":memory:"):
        raise ConfigError("For history in memory, leave out store and call session() with no id.")
    secret_files.add_store(path := paths.expanded(location).absolute())
    return SQLite(path)


def _postgres(url: Secret) -> Database:
    try:
        from turnkeep.store.postgres import Postgres
    except ImportError:
        raise ConfigError(
            'A PostgreSQL store needs an extra: run `pip install ".[postgres]"` in '
            "turnkeep's folder."
        ) from None
    return Postgres(url)
