"""Putting attachments into messages, and leaving out those that an endpoint cannot take."""

import re
from collections.abc import Iterable
from itertools import product
from typing import Any

from anthropic_plugins.content.blocks import media_blocks, tags_needed
from anthropic_plugins.endpoints.profiles import profile_of, signer_of
from anthropic_plugins.extensions.attachments.clouds import (
    SMALL_IMAGE_PLATFORMS,
    fit_for_cloud,
)
from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.recovery import amendment, blamed_entries, in_force
from turnkeep.core import parts
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.fitter import Fitter
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, Model, RequestState
from turnkeep.core.settings import Config, Setting
from turnkeep.util.jsonio import Json, mappings_in

_REFUSALS = ("invalid_request", "not_found", "server")
_ABOUT_MEDIA = re.compile(r"image|media|\bpdf|document|file_id|file not found", re.IGNORECASE)


class AnthropicAttachmentsExtension(Extension):
    name = "anthropic_attachments"
    required_tags = frozenset({"anthropic"})
    settings = (
        Setting(
            "anthropic_citations",
            bool,
            "Whether answers cite the attached documents.",
            False,
            label="Citations",
            icon="quote",
        ),
    )

    def get_tags(self, config: Config, model: Model) -> Iterable[str]:
        return ["citing"] if config["anthropic_citations"] else []

    def to_native(self, message: Draft, native: Native) -> None:
        fitter = Fitter(message)
        holder = native["content"][0] if message["role"] == "tool" else native
        holder["content"] = fitter.added_to(holder["content"])
        if meta := fitter.metadata(media_blocks(native["content"])):
            native["_metadata"] = native.get("_metadata", {}) | meta

    def prepare(self, state: RequestState) -> None:
        """Media of earlier turns gives way to a note. What is attached now must get through."""
        history = state["history"]
        for entry in history.unanswered:
            if not entry.message or not entry.meta.get("assets"):
                continue
            blocks = media_blocks(entry.message["content"])
            for asset, block in zip(entry.meta["assets"], blocks, strict=False):
                if problem := _obstacle(state, asset, block):
                    if entry is history.entries[history.last_prompt]:
                        raise ConfigError(problem)
                    state["notices"].append(NoticeEvent("media", f"{problem} It is left out."))
        if profile_of(state["config"]).platform in SMALL_IMAGE_PLATFORMS:
            fit_for_cloud(state)

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        if error.category not in _REFUSALS or not _ABOUT_MEDIA.search(f"{error.code} {error}"):
            return None
        history = state["history"]
        removals = in_force(state, "withhold_media")
        withheld = {pair for each in removals for pair in product(each["entries"], each["assets"])}
        # This turn's prompt is the caller's to mend.
        held = [
            (entry.id, asset["id"])
            for at, entry in enumerate(history.entries)
            for asset in _assets(entry.native)
            if at != history.last_prompt and (entry.id, asset["id"]) not in withheld
        ]
        if (blamed := blamed_entries(state, error, outgoing_of(state))) is not None:
            held = [each for each in held if each[0] in blamed]
        if not held:
            return None
        return amendment(
            state,
            "withhold_media",
            f"The endpoint refused {len(held)} stored attachment(s), which are left out.",
            entries=sorted({entry_id for entry_id, _ in held}),
            assets=sorted({asset for _, asset in held}),
        )

    def from_native(self, native: Native, message: Draft) -> None:
        parts.show_assets(_assets(native), native["_metadata"], message)
        if native["role"] == "assistant" and (citations := _citations_in(native["content"])):
            message["metadata"]["citations"] = citations

    def read_asset(self, native: Native, wanted: str) -> bytes | None:
        return parts.read_asset(media_blocks(native["content"]), wanted)


def _obstacle(state: RequestState, asset: Json, block: Native) -> str | None:
    name, model = asset["name"] or f"the {asset['type']}", state["model"]["id"]
    if asset.get("signer") not in (None, signer_of(state["config"])):
        return f"{name} was uploaded to another endpoint. Upload it to this one."
    if block["source"].get("type") == "url" and "no_url_sources" in state["capabilities"]:
        return f"This endpoint takes no URLs, and turnkeep fetches none. Download {name} first."
    missing = sorted(tags_needed(block) - state["capabilities"].keys())
    if missing and block["source"].get("type") != "text":  # Text can go as text.
        return (
            f"Cannot send {name}: {model} is not known to take {missing[0]} here. "
            f'If it does, set capabilities={{"{missing[0]}": true}}.'
        )
    return None


def _assets(native: Native) -> list[Json]:
    if native.get("role") != "user":
        return []
    stored: list[Json] | None = native["_metadata"].get("assets")
    return stored or [parts.describe(block) for block in media_blocks(native["content"])]


def _citations_in(content: Any) -> list[Json]:
    """In one shape, whether they are of documents or of web pages."""
    found, end = [], 0
    for block in as_blocks(content):
        if block["type"] == "text":
            end += len(block.get("text") or "")
            found += [_citation(each, end) for each in mappings_in(block.get("citations"))]
    return found


def _citation(given: Json, end: int) -> Json:
    """`end` is where in the message's text the cited passage ends."""
    title = given.get("title") or given.get("document_title")
    url = given.get("url") or given.get("source")
    return {"cited_text": None, **given, "title": title, "url": url, "end": end}
