"""Long base64 strings, such as attachments, kept once however many entries hold them.

It works on the JSON text of a message, so it knows no block type and cannot alter a value.
"""

import re
from collections import Counter
from collections.abc import Iterable
from hashlib import sha256

from turnkeep.store.database import Sql, batches

SMALLEST = 4096
_BLOB = re.compile(rf'"([A-Za-z0-9+/]{{{SMALLEST},}}+={{0,2}})"')
_GAP = "\x01"  # JSON text has no bare control character.


def take_out(text: str, found: dict[str, str]) -> tuple[str, str | None]:
    """The text with a gap for each blob, and their digests in order. `found` gets the blobs."""
    if len(text) < SMALLEST:
        return text, None
    parts = _BLOB.split(text)
    digests = [sha256(blob.encode()).hexdigest() for blob in parts[1::2]]
    found.update(zip(digests, parts[1::2], strict=True))
    return _GAP.join(parts[::2]), " ".join(digests) or None


def put_back(text: str, digests: str, found: dict[str, str]) -> str:
    first, *rest = text.split(_GAP)
    filled = (f'"{found[each]}"{part}' for each, part in zip(digests.split(), rest, strict=True))
    return "".join((first, *filled))


def fetch(sql: Sql, held: Iterable[str | None]) -> dict[str, str]:
    found: dict[str, str] = {}
    for marks, batch in batches([digest for digest, _ in _uses(held)]):
        statement = f"SELECT digest, data FROM turnkeep_blobs WHERE digest IN ({marks})"
        found.update(sql.execute(statement, batch).fetchall())
    return found


def keep(sql: Sql, held: Iterable[str | None], found: dict[str, str]) -> None:
    """Counting a use locks the row, so a delete elsewhere cannot take the blob meanwhile."""
    for digest, uses in _uses(held):
        if not _count(sql, digest, uses):
            sql.execute(
                "INSERT INTO turnkeep_blobs VALUES (?, ?, ?)"
                " ON CONFLICT (digest) DO UPDATE SET uses = turnkeep_blobs.uses + excluded.uses",
                (digest, uses, found[digest]),
            )


def release(sql: Sql, held: Iterable[str | None]) -> None:
    for digest, uses in _uses(held):
        _count(sql, digest, -uses)
        sql.execute("DELETE FROM turnkeep_blobs WHERE digest = ? AND uses <= 0", (digest,))


def _count(sql: Sql, digest: str, uses: int) -> bool:
    statement = "UPDATE turnkeep_blobs SET uses = uses + ? WHERE digest = ?"
    return sql.execute(statement, (uses, digest)).rowcount > 0


def _uses(held: Iterable[str | None]) -> list[tuple[str, int]]:
    """Sorted, so that two transactions take their locks in the same order."""
    return sorted(Counter(" ".join(filter(None, held)).split()).items())
