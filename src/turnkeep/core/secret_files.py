"""Which files usually hold secrets, and so reach a model only by a person's choice."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from turnkeep.core import paths

# Matched against the end of a path in lower case.
_SECRET = re.compile(
    r"""/(
        \.env([._-][^/]*)? | [^/]*\.env(\.(local|dev|development|prod|production|staging|test))?
      | \.envrc(\.[^/]*)? | \.flaskenv | \.dev\.vars(\.[^/]*)?
      | [._]netrc | \.npmrc | \.pypirc | \.pgpass | pgpass\.conf | \.pg_service\.conf | \.my\.cnf
      | \.git-credentials | \.git/(modules/.+/)?config | \.htpasswd | \.s3cfg | \.boto
      | \.vault[-_](token|pass[^/]*) | \.dockercfg | \.docker/config\.json | gh/hosts\.yml
      | \.mcp\.json | \.claude\.json | \.\w+_history | huggingface/token
      | id_(rsa|dsa|ecdsa|ed25519)([_-][^/.]*)?
      | [^/]*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|tfstate|tfvars|tfvars\.json)
      | ([^/]*[._-])?(secrets?|credentials)
        ((\.\w+)?\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties))?
      | (client_secret|service[-_]?account|[^/]*-adminsdk-)[^/]*\.json | (auth|token)\.json
      | ([^/]*\.)?kubeconfig(\.ya?ml)?
      | secrets/[^/.]+(\.(txt|json|ya?ml|toml))?
      | (\.ssh|\.aws|\.azure|\.gnupg|\.kube|\.secrets|\.config/gcloud)/.+
    )(~|\.(bak|backup|old|orig|save|swp))*\Z""",
    re.VERBOSE | re.DOTALL,
)
_PUBLIC = re.compile(r"(^|[._-])(example|sample|template|tmpl|tpl|dist)([._-]|$)|\.pub$")
# A site's key is named after it, as in example.com.key.
_KEY_SUFFIXES = (".key", ".pem")
# No pattern above ends so, but for those that begin with a dot or take a whole folder.
_CODE = re.compile(r"[^.].*\.(py|pyc|pyi|[jt]sx?|map|[ch]|[ch]pp|go|rs|java|rb|php|md|html|css)")

_stores: set[str] = set()


def holds_secrets(path: str | os.PathLike[str]) -> bool:
    """By any of its names, in any letter case. Pass the path as given, with links unresolved."""
    return Path(path) in SecretFiles(own_paths())


def add_store(path: Path) -> None:
    _stores.add(os.path.realpath(path))


def is_store(path: Path) -> bool:
    """One of this process. Closing such a file anywhere in it would drop SQLite's locks."""
    default = os.path.realpath(paths.data_folder() / "sessions.db")
    return re.sub(r"-(wal|shm|journal)$", "", os.path.realpath(path)) in {default, *_stores}


def own_paths() -> list[str]:
    config = paths.config_file()
    places = config, config.parent, paths.data_folder(), paths.cache_folder()
    return [*map(os.path.realpath, places), *_stores]


class SecretFiles:
    """The rule for many files at once. It remembers the folders that it has looked into."""

    def __init__(self, own: Iterable[str]) -> None:
        places = "|".join(re.escape(Path(each).as_posix().casefold()) for each in own)
        self._own = re.compile(rf"({places or chr(0)})(/|(-wal|-shm|-journal)?\Z)")
        self._named: dict[Path, set[tuple[int, int]]] = {}

    def __contains__(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        if any(map(self._is_named, {path.absolute(), real})):
            return True
        # A link named .env makes a secret of its target, and a hard link has no target to follow.
        return _identity(real) in self._named_in_or_above(real.parent)

    def named_in(self, folder: str, names: Iterable[str]) -> list[str]:
        """Those of a folder's files that are secret by name. It is quick enough for a big tree."""
        start = f"{folder.rstrip('/')}/".replace(os.sep, "/").casefold()
        if not (self._own.match(start) or _SECRET.search(f"{start}any.py")):
            paths = (
                (name, start + name.casefold()) for name in filterfalse(_CODE.fullmatch, names)
            )
            names = [name for name, path in paths if _SECRET.search(path) or self._own.match(path)]
        return [name for name in names if self._is_named(Path(folder, name))]

    def _is_named(self, path: Path) -> bool:
        text, name = path.as_posix().casefold(), path.name.casefold()
        if self._own.match(text):
            return True
        is_public = _PUBLIC.search(name) and not name.endswith(_KEY_SUFFIXES)
        return bool(_SECRET.search(text) and not is_public and not os.path.isdir(path))  # noqa: PTH112

    def _named_in_or_above(self, folder: Path) -> set[tuple[int, int]]:
        if folder not in self._named:
            found = set() if folder == folder.parent else {*self._named_in_or_above(folder.parent)}
            with suppress(OSError), os.scandir(folder) as entries:
                named = (Path(e) for e in entries if _SECRET.match(f"/{e.name.casefold()}"))
                found.update(filter(None, map(_identity, filter(self._is_named, named))))
            self._named[folder] = found
        return self._named[folder]


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
