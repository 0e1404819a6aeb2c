"""What is known of a model: from an endpoint's list, official or OpenAI-style, or a table."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

from anthropic_plugins.endpoints.clouds import enforces_schemas
from anthropic_plugins.endpoints.profiles import Profile, load_table
from turnkeep.core.plugins import Model
from turnkeep.util.jsonio import Json, as_mapping

# Cloud platforms put a region and a vendor before the name, and a date or a version after it.
# A Bedrock ARN ends in such an id.
_ID = r"(?:arn:[^/]+/)?(?:[\w-]+\.)*claude-(?:{})(?:[-@]\d{{8}})?(?:-v\d+(?::\d+)?)?"
_TAG_NAMES = {"image_input": "images", "pdf_input": "documents"}


@cache
def _rows(table: str) -> list[tuple[re.Pattern[str], Json]]:
    return [
        (re.compile(_ID.format(row.pop("pattern"))), row) for row in load_table(table)["models"]
    ]


@lru_cache(maxsize=256)
def look_up(table: str, model_id: str) -> Json:
    """The model's row, or nothing: a model that is not listed is not guessed at."""
    return next((row for pattern, row in _rows(table) if pattern.fullmatch(model_id)), {})


def describe(entry: Json) -> Model:
    """Only what the entry says. `tags` are what it supports, and `lacks` what it rules out."""
    capabilities = entry.get("capabilities")
    flags, meta = dict(_flags(as_mapping(capabilities), "")), as_mapping(entry.get("meta"))
    windows = entry.get("max_input_tokens"), entry.get("context_length"), entry.get("max_model_len")
    name = entry.get("display_name") or entry.get("name")
    return {
        "id": entry["id"],
        "display_name": name if isinstance(name, str) else entry["id"],
        "created_at": _created(entry),
        "owned_by": owner if isinstance(owner := entry.get("owned_by"), str) else None,
        "lifecycle": entry.get("lifecycle"),
        "max_input_tokens": next(filter(_is_count, (*windows, meta.get("n_ctx"))), None),
        "max_tokens": entry["max_tokens"] if _is_count(entry.get("max_tokens")) else None,
        "capabilities": capabilities,
        "tags": sorted(tag for tag, supported in flags.items() if supported),
        "lacks": sorted(tag for tag, supported in flags.items() if not supported),
    }


def with_table(model: Model, profile: Profile) -> Model:
    """Fill in what discovery left unsaid, where the endpoint is known to serve Claude."""
    row = look_up("endpoints/models.toml", model["id"]) if profile.serves_claude else {}
    unsaid = {key: value for key, value in row.items() if model.get(key) is None}
    tags = {*model["tags"], *row.get("tags", ())} - {*model["lacks"]}
    if not enforces_schemas(profile, model["id"]):
        tags.discard("structured_outputs")
    return {**model, **unsaid, "tags": sorted(tags)}


def _flags(tree: Json, prefix: str) -> Iterator[tuple[str, bool]]:
    for name, node in tree.items():
        if isinstance(node, dict):
            if isinstance(supported := node.get("supported"), bool):
                yield _TAG_NAMES.get(prefix + name, prefix + name), supported
            if supported is not False:
                yield from _flags(node, f"{prefix}{name}.")


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _created(entry: Json) -> str | None:
    if isinstance(created := entry.get("created_at"), str):
        return created
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(entry["created"], UTC).isoformat()
    return None
