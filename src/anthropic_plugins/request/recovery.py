"""From a refused request to the smallest amendment under which it may pass.

The search goes in stages. The first ones guess from the refusal's words, one for each way of
numbering messages. The rest are the last resort, which reads no words. Each stage takes the place
of the one before, and the host keeps amendments only with the reply that they made possible. So a
wrong guess costs one refused request and changes nothing.
"""

import re
from collections.abc import Iterator

from anthropic_plugins.content.blocks import THINKING_TYPES, media_blocks
from anthropic_plugins.endpoints.profiles import signer_of
from anthropic_plugins.request.options import flatten
from anthropic_plugins.request.outgoing import Outgoing, with_parts
from anthropic_plugins.request.repairs import Target, reply_block
from turnkeep.core.errors import ProviderError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Native
from turnkeep.core.parts import as_blocks, asset_id, is_media
from turnkeep.core.plugins import RequestState
from turnkeep.core.request import is_new
from turnkeep.core.transport.errors import ADVICE
from turnkeep.util.jsonio import Json

_PATH = re.compile(r"\bmessages[.\[](\d{1,9})")
_ABOUT_THINKING = re.compile(r"signature|redacted_thinking|`?thinking`? block|cannot be `thinking`")
_ABOUT_MISSING_THINKING = re.compile(r"must be passed back")
_ABOUT_SYSTEM_ROLE = re.compile(
    r"system|tool_addition|tool_removal|inline-tools|tool-changes|tool_reference|beta flag"
)
_ABOUT_STRICT = re.compile(r"\bstrict\b|schema|grammar", re.IGNORECASE)
_ABOUT_MAX_TOKENS = re.compile(r"max_(completion_)?tokens|in the completion|output tokens")
_MIN_MAX_TOKENS = 512
_API_NUMBERING, _LITERAL_NUMBERING, _LAST_RESORT = range(3)
_NOTICES = {
    "unchanged": "The endpoint refused the request. Trying once more.",
    "withhold_thinking": "The endpoint refused earlier thinking, so that is left out from now on.",
    "empty_thinking": "The endpoint wants thinking in each reply, so an empty block is added.",
    "no_system_messages": "The model takes no system messages, so changes replace its prompt.",
    "no_strict": "The endpoint refused strict tools, so turnkeep alone checks their arguments.",
    "plain_reply": "The endpoint refused an earlier reply, so only its text and calls are sent.",
    "plainest": "The endpoint refused the history, so it is sent as plain messages and calls.",
    "withhold_media": "The endpoint refused stored attachments, so they are left out.",
    "leave_out": "The endpoint refused an earlier message or tool result, so that is left out.",
}


def amendment_for(
    state: RequestState, error: ProviderError, outgoing: Outgoing, target: Target
) -> Json | None:
    if error.category not in ("invalid_request", "too_long"):
        return None
    config, limit = state["config"], state["request"]["payload"]["max_tokens"]
    words = str(error).removesuffix(ADVICE["too_long"])
    is_given = config["max_tokens"] or "max_tokens" in flatten(config["request_options"])
    is_about_limit = _ABOUT_MAX_TOKENS.search(words) and not _PATH.search(words)
    if is_about_limit and not is_given and limit > _MIN_MAX_TOKENS:
        notice = f"The endpoint has no room for {limit:,} tokens of reply, so half are asked for."
        return amendment(state, "max_tokens", notice, model=target.model, limit=limit // 2)
    if is_about_limit:
        return None
    return _Search(state, error, outgoing, target).next_amendment()


def blamed_entries(
    state: RequestState, error: ProviderError, outgoing: Outgoing
) -> list[str] | None:
    """The entries of the message that the error names. None if it names none."""
    if (stage := _stage(state)) >= _LAST_RESORT:
        return []
    named = _named_message(error, outgoing.messages(), stage)
    return None if named is None else outgoing.sources()[named]


def amendment(state: RequestState, kind: str, notice: str, **fields: object) -> Json:
    """One that holds only for the endpoints that share this request's signer."""
    return {"type": kind, "notice": notice, "signer": signer_of(state["config"]), **fields}


def in_force(state: RequestState, kind: str) -> list[Json]:
    """The amendments of one type that this request is under. Another endpoint's do not count."""
    signers = None, signer_of(state["config"])
    every = with_parts(state["amendments"])
    return [each for each in every if each["type"] == kind and each.get("signer") in signers]


class _Search:
    def __init__(
        self, state: RequestState, error: ProviderError, outgoing: Outgoing, target: Target
    ) -> None:
        self._state, self._error, self._target = state, error, target
        self._history = state["history"]
        self._messages, self._sources = outgoing.messages(), outgoing.sources()
        self._has_system_role = any(each["role"] == "system" for each in self._messages)
        self._has_strict = outgoing.enforces_tools and any(
            tool.get("strict") for tool in self._history.tools
        )

    def next_amendment(self) -> Json | None:
        stage = _stage(self._state)
        if stage < _LAST_RESORT:
            named = _named_message(self._error, self._messages, stage)
            guesses = self._guesses(named)
            if guess := next((each for each in guesses if is_new(each, self._state)), None):
                return guess
            if named != _named_message(self._error, self._messages, _LITERAL_NUMBERING):
                return self._begin(_LITERAL_NUMBERING, self._offer("unchanged", lasting=False))
        if self._error.category == "too_long":
            return None
        return self._last_resort(stage)

    def _guesses(self, named: int | None) -> Iterator[Json]:
        """The likeliest first."""
        words = str(self._error)
        role = None if named is None else self._messages[named]["role"]
        if _ABOUT_MISSING_THINKING.search(words):
            yield self._offer("empty_thinking")
        stale = self._thinking_from(named) or self._thinking_from(0)
        if stale and _ABOUT_THINKING.search(words):
            yield self._offer("withhold_thinking", entries=stale)
        if self._has_system_role and (role == "system" or _ABOUT_SYSTEM_ROLE.search(words)):
            yield self._offer("no_system_messages", model=self._target.model)
        if self._has_strict and _ABOUT_STRICT.search(words):
            yield self._offer("no_strict")
        if named is None:
            suspects = self._unanswered() if self._error.category == "too_long" else []
        elif not self._follows_earlier_guesses(suspects := self._sources[named]):
            return
        if role == "assistant":
            yield self._offer("plain_reply", entries=suspects)
        elif earlier := self._from_earlier_turns(suspects):
            yield from self._leaving_out(earlier, named)

    def _leaving_out(self, entry_ids: list[str], named: int | None) -> Iterator[Json]:
        """First what would be lost along with them, in case that alone is the cause."""
        if named is not None:
            voids = self._target.profile.requires_signatures or in_force(
                self._state, "withhold_thinking"
            )
            if voids and (later := self._thinking_from(named)):
                yield self._offer("withhold_thinking", entries=later)
            entries = [self._history.entries[self._history.position(each)] for each in entry_ids]
            yield from filter(None, [self._no_media(entries)])
        yield self._offer("leave_out", entries=entry_ids)

    def _follows_earlier_guesses(self, suspects: list[str]) -> bool:
        """An endpoint names its first bad message. Numbers that go back mean something else."""
        place = self._history.position
        guessed = [
            place(each["entries"][0])
            for each in _on_trial(self._state)
            if each["type"] in ("plain_reply", "leave_out")
        ]
        return max(map(place, suspects), default=-1) >= max(guessed, default=-1)

    def _last_resort(self, stage: int) -> Json | None:
        if stage < _LAST_RESORT:
            # If the refusal was a passing one, no content must get the blame.
            has_guessed = any(each.get("lasting", True) for each in _on_trial(self._state))
            is_worthwhile = has_guessed or self._copies()
            unchanged = self._offer("unchanged", lasting=False)
            return self._begin(_LAST_RESORT, unchanged) if is_worthwhile else None
        # Worked out once, while the request is still unchanged.
        cache = self._state["cache"]
        if stage == _LAST_RESORT:
            cache["last_resort"] = self._copies()
        left = cache.get("last_resort", [])[stage - _LAST_RESORT :]
        return self._begin(stage + 1, left[0]) if left else None

    def _copies(self) -> list[Json]:
        """Ever plainer copies of the request, the least loss first."""
        sent = {entry_id for ids in self._sources for entry_id in ids}
        # This turn's prompt is the caller's to mend.
        stored = [
            entry
            for at, entry in enumerate(self._history.entries)
            if entry.id in sent and entry.kind != "reply" and at != self._history.last_prompt
        ]
        taken = self._last_reply_here()
        untaken = [each for each in stored if self._history.position(each.id) > taken]
        no_strict = self._offer("no_strict") if self._has_strict else None
        plainest, media = self._plainest(stored), self._no_media(stored)
        # What no reply ever followed was never shown to be acceptable.
        earlier = self._from_earlier_turns(self._unanswered())
        leave_out = self._offer("leave_out", entries=earlier) if earlier else None
        copies = [
            no_strict,
            plainest,
            self._no_media(untaken),
            leave_out,
            _together(media, plainest, no_strict),
            _together(leave_out, media, plainest, no_strict),
            self._offer("empty_thinking") if self._may_want_thinking() else None,
        ]
        return [copy for at, copy in enumerate(copies) if copy and copy not in copies[:at]]

    def _plainest(self, stored: list[Entry]) -> Json | None:
        """No thinking, system message or unusual block, and so none of the betas of those."""
        unusual = [
            entry_id
            for message, ids in zip(self._messages, self._sources, strict=True)
            if message["role"] == "assistant"
            and any(reply_block(each, False, self._target) != each for each in message["content"])
            for entry_id in ids
        ]
        unusual += [each.id for each in stored if _has_unusual_input(each.message["content"])]
        parts = [{"type": "plain_reply", "entries": unusual}] if unusual else []
        if stale := self._thinking_from(0):
            parts.append({"type": "withhold_thinking", "entries": stale})
        if self._has_system_role:
            parts.append({"type": "no_system_messages", "model": self._target.model})
        has_optional_beta = self._state["features"].get("threshold_compaction")
        return self._offer("plainest", parts=parts) if parts or has_optional_beta else None

    def _no_media(self, entries: list[Entry]) -> Json | None:
        held = [(e.id, asset_id(b)) for e in entries for b in media_blocks(e.message["content"])]
        ids, assets = sorted({each for each, _ in held}), sorted({each for _, each in held})
        return self._offer("withhold_media", entries=ids, assets=assets) if held else None

    def _may_want_thinking(self) -> bool:
        """Some endpoints refuse calls that another model made without it."""
        return not self._target.profile.requires_signatures and any(
            entry.meta.get("call_ids") and entry.meta["origin"].get("signer") != self._target.signer
            for entry in self._history.entries
        )

    def _last_reply_here(self) -> int:
        """The endpoint has taken all that comes before this place."""
        here, entries = (self._target.signer, self._target.profile.platform), self._history.entries
        for at in reversed(range(len(entries))):
            origin = entries[at].meta.get("origin", {}) if entries[at].kind == "reply" else {}
            if (origin.get("signer"), origin.get("platform")) == here:
                return at
        return -1

    def _thinking_from(self, start: int | None) -> list[str]:
        """The replies that hold thinking, from this message on."""
        return [
            entry_id
            for message, ids in zip(self._messages[start:], self._sources[start:], strict=True)
            if any(block["type"] in THINKING_TYPES for block in message["content"])
            for entry_id in ids
        ]

    def _unanswered(self) -> list[str]:
        return [entry.id for entry in self._history.unanswered]

    def _from_earlier_turns(self, suspects: list[str]) -> list[str]:
        """What this turn brought is the caller's to mend, so its refusal is raised."""
        wanted = set(suspects)
        return [
            entry.id
            for at, entry in enumerate(self._history.entries[: self._state["inherited"]])
            if entry.id in wanted
            and entry.kind in ("prompt", "nudge", "result")
            and at != self._history.last_prompt
        ]

    def _offer(self, kind: str, **fields: object) -> Json:
        return amendment(self._state, kind, _NOTICES[kind], **fields)

    def _begin(self, stage: int, first: Json) -> Json:
        return first | {"instead": True, "stage": stage, "after": self._history.head}


def _on_trial(state: RequestState) -> list[Json]:
    """A stored amendment is followed by its reply, so it was made at an earlier head."""
    return [each for each in state["amendments"] if each.get("made_at") == state["history"].head]


def _stage(state: RequestState) -> int:
    begun = (each for each in state["amendments"] if each.get("after") == state["history"].head)
    return max((each.get("stage", 0) for each in begun), default=_API_NUMBERING)


def _named_message(error: ProviderError, messages: list[Native], numbering: int) -> int | None:
    """The API counts a system message with the one before it. Others count each."""
    places = [
        at
        for at, message in enumerate(messages)
        if message["role"] != "system" or numbering == _LITERAL_NUMBERING
    ]
    found = _PATH.search(str(error))
    return places[int(found[1])] if found and int(found[1]) < len(places) else None


def _has_unusual_input(content: str | list[Native] | None) -> bool:
    return any(
        _has_unusual_input(block.get("content"))
        if block["type"] == "tool_result"
        else block["type"] != "text" and not is_media(block)
        for block in as_blocks(content)
    )


def _together(*amendments: Json | None) -> Json | None:
    """As one, of the first one's type."""
    if len(given := [each for each in amendments if each]) < 2:
        return next(iter(given), None)
    notice = " ".join(each["notice"] for each in given)
    return given[0] | {"notice": notice, "parts": [*given[0].get("parts", ()), *given[1:]]}
