"""After a refusal: ever plainer copies of the request, so that no stored entry blocks a session."""

import re
from collections.abc import Iterator

from openai_plugins.endpoint import signer_of
from openai_plugins.outgoing import amended, unsummarized
from turnkeep.core import parts
from turnkeep.core.errors import ProviderError
from turnkeep.core.plugins import RequestState
from turnkeep.core.request import is_new
from turnkeep.util.jsonio import Json

_NOTICES = {
    "no_summary": "The endpoint gives no summary of its reasoning, so none is asked for.",
    "plain_reply": "The endpoint refused its earlier reasoning, so that is left out.",
    "withhold_media": "The endpoint refused stored attachments, so they are left out.",
    "no_strict": "The endpoint refused a strict tool, so turnkeep alone checks its arguments.",
    "unchanged": "The endpoint refused the request, which is sent once more.",
    "leave_out": "The endpoint refused an earlier message or tool result, so that is left out.",
}
_HINTS = {
    "no_summary": r"reasoning[ .]summar",
    "plain_reply": r"encrypted|\bitem\b.*\b(rs|msg|fc)_|reasoning' item",
    "withhold_media": r"image|\bpdf|\bfile|multimodal|download|input text",
    "no_strict": r"schema for function",
}
# These are about the settings, which are the caller's to mend.
_NOT_CONTENT = re.compile(r"unsupported[ _](parameter|value)|unknown[ _]parameter|_min_value", re.I)


def amendment_for(state: RequestState, error: ProviderError) -> Json | None:
    """The host stores one only if the request then gets a reply."""
    if error.category not in ("invalid_request", "not_found", "server") or error.status is None:
        return None
    words, signer = f"{error.code} {error}", signer_of(state["config"])
    offers = [
        {"type": kind, "notice": _NOTICES[kind], "signer": signer, **fields}
        for kind, fields in _offers(state)
    ]
    offers = [offer for offer in offers if is_new(offer, state)]
    for offer in offers:
        if re.search(_HINTS.get(offer["type"], "(?!)"), words, re.I):
            return offer
    guesses = [offer for offer in offers if offer["type"] != "no_summary"]
    if error.category != "invalid_request" or _NOT_CONTENT.search(words):
        return None
    return guesses[0] if any(each["type"] != "unchanged" for each in guesses) else None


def _offers(state: RequestState) -> Iterator[tuple[str, Json]]:
    """The least loss first."""
    history, payload = state["history"], state["request"]["payload"]
    # This turn's prompt is the caller's to mend.
    entries = [
        each for each in unsummarized(state)[1] if each.is_sent and each is not history.prompt
    ]
    signer = signer_of(state["config"])
    own = [e.id for e in entries if e.kind == "reply" and e.meta["origin"].get("signer") == signer]
    media = [
        each.id
        for each in entries
        if each.kind != "reply"
        and any(
            parts.is_media(part) or part["type"] in ("input_image", "input_file")
            for part in parts.as_blocks(each.message["content"])
        )
    ]
    answered = {each.id for each in history.entries[: history.last_reply + 1]}
    untaken = [each.id for each in entries if each.id not in answered]

    yield "unchanged", {"lasting": False}  # If the refusal was a passing one, nothing is to blame.
    if (
        "summary" in payload.get("reasoning", ())
        and not state["config"]["openai_reasoning_summary"]
    ):
        yield "no_summary", {}
    if any(tool.get("strict") for tool in payload.get("tools", ())):
        yield "no_strict", {}
    for kind, ids in (
        ("withhold_media", [each for each in media if each not in answered]),
        ("plain_reply", own),
        ("withhold_media", media),
        ("leave_out", untaken),
    ):
        done = amended(state, kind)
        if new := [each for each in ids if each not in done]:
            # The last is tried alone at first, so that it costs no reasoning if it is enough.
            yield kind, {"entries": new} | ({"instead": True} if kind == "leave_out" else {})
