"""From a refused request to the smallest amendment under which it may pass.

The host keeps an amendment only if the request then gets a reply, so a wrong guess costs one
refused request and changes nothing.
"""

import re
from collections.abc import Iterator

from anthropic_plugins.blocks import THINKING_TYPES
from anthropic_plugins.failures import ADVICE
from anthropic_plugins.outgoing import Outgoing
from anthropic_plugins.profiles import signer_of
from anthropic_plugins.raw_options import flatten
from anthropic_plugins.repairs import Target
from turnkeep.core.errors import ProviderError
from turnkeep.core.jsonio import Json
from turnkeep.core.plugins import RequestState, is_new

_PATH = re.compile(r"\bmessages[.\[](\d{1,9})")
_ABOUT_THINKING = re.compile(r"signature|redacted_thinking|`?thinking`? block|cannot be `thinking`")
_ABOUT_SYSTEM_ROLE = re.compile(r"system|tool_addition|tool_removal|inline-tools|tool_reference")
_ABOUT_MAX_TOKENS = re.compile(r"max_(completion_)?tokens|in the completion|output tokens")
_LEAST_MAX_TOKENS = 512
_PLAIN = "The endpoint refused an earlier reply, so only its text and calls are sent."
_USUAL_TYPES = ("text", "tool_use", *THINKING_TYPES)


def amendment_for(
    state: RequestState, error: ProviderError, outgoing: Outgoing, target: Target
) -> Json | None:
    if error.category not in ("invalid_request", "too_long"):
        return None
    offers = _offers(state, error, outgoing, target)
    return next((each for each in offers if is_new(each, state)), None)


def _offers(
    state: RequestState, error: ProviderError, outgoing: Outgoing, target: Target
) -> Iterator[Json]:
    """The likeliest first."""
    messages, sources, words = outgoing.messages(), outgoing.sources(), str(error)
    named = named_message(error, len(messages))
    role = None if named is None else messages[named]["role"]

    def omission(kind: str, notice: str, **fields: object) -> Json:
        return amendment(state, kind, f"{notice} It stays stored.", **fields)

    config, limit = state["config"], state["request"]["payload"]["max_tokens"]
    is_given = config["max_tokens"] or "max_tokens" in flatten(config["request_options"] or {})
    is_about_limit = _ABOUT_MAX_TOKENS.search(words.removesuffix(ADVICE["too_long"]))
    if not is_given and limit > _LEAST_MAX_TOKENS and is_about_limit and named is None:
        notice = f"The endpoint has no room for {limit:,} tokens of reply, so half are asked for."
        yield amendment(state, "max_tokens", notice, model=target.model, limit=limit // 2)
    if _ABOUT_THINKING.search(words) and (stale := _with_thinking(messages, sources, named)):
        notice = "The endpoint refused earlier thinking, so that is left out from now on."
        yield omission("withhold_thinking", notice, entries=stale)
    has_system_role = any(message["role"] == "system" for message in messages)
    if has_system_role and (role == "system" or _ABOUT_SYSTEM_ROLE.search(words)):
        notice = "The model takes no system messages, so changes replace its system prompt."
        yield omission("no_system_messages", notice, model=target.model)
    if role == "assistant" and named is not None:
        yield omission("plain_reply", _PLAIN, entries=sources[named])
    # What no reply ever followed was never shown to be acceptable.
    suspects = sources[named] if named is not None else [e.id for e in state["history"].unanswered]
    earlier = _from_earlier_turns(state, suspects)
    # Compatible endpoints seldom say which message they mean.
    is_a_guess = named is None and error.category == "invalid_request"
    unusual = _unusual_replies(state, messages, sources) if is_a_guess else []
    if is_a_guess and (earlier or unusual):
        # If the refusal was a passing one, no content must get the blame.
        notice = "The endpoint refused the request without saying what in it. Trying once more."
        yield {"type": "unchanged", "notice": notice, "lasting": False}
    if earlier:
        notice = "The endpoint refused an earlier message or tool result, so that is left out."
        yield omission("leave_out", notice, entries=earlier)
    if unusual:
        yield omission("plain_reply", _PLAIN, entries=unusual)


def named_message(error: ProviderError, count: int) -> int | None:
    """The place of the message that the error blames, if it blames one."""
    found = _PATH.search(str(error))
    return int(found[1]) if found and int(found[1]) < count else None


def amendment(state: RequestState, kind: str, notice: str, **fields: object) -> Json:
    """One that holds only for the endpoints that share this request's signer."""
    return {"type": kind, "notice": notice, "signer": signer_of(state["config"]), **fields}


def in_force(state: RequestState, kind: str) -> list[Json]:
    """The amendments of one type that this request is under. Another endpoint's do not count."""
    signers = None, signer_of(state["config"])
    return [a for a in state["amendments"] if a["type"] == kind and a.get("signer") in signers]


def _with_thinking(messages: list[Json], sources: list[list[str]], named: int | None) -> list[str]:
    """The named message and all later ones that hold thinking; failing that, all that do."""
    holders = [
        at
        for at, message in enumerate(messages)
        if any(block["type"] in THINKING_TYPES for block in message["content"])
    ]
    chosen = [at for at in holders if at >= (named or 0)] or holders
    return [entry_id for at in chosen for entry_id in sources[at]]


def _unusual_replies(
    state: RequestState, messages: list[Json], sources: list[list[str]]
) -> list[str]:
    """Those of earlier turns that hold more than text, thinking and calls."""
    return [
        entry_id
        for message, ids in zip(messages, sources, strict=True)
        if message["role"] == "assistant"
        and any(b["type"] not in _USUAL_TYPES for b in message["content"])
        for entry_id in ids
        if state["history"].position(entry_id) < state["inherited"]
    ]


def _from_earlier_turns(state: RequestState, suspects: list[str]) -> list[str]:
    """What this turn brought is the caller's to mend, so its refusal is raised."""
    history, wanted = state["history"], set(suspects)
    return [
        entry.id
        for at, entry in enumerate(history.entries[: state["inherited"]])
        if entry.id in wanted
        and entry.kind in ("prompt", "nudge", "result")
        and at != history.last_prompt
    ]
