"""The endpoints of the state machine. They play the moves that it draws, and keep a record."""

import json
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from support import flat

from turnkeep.testing import (
    Raw,
    Refusal,
    Script,
    ScriptedEndpoint,
    ScriptedResponses,
    check_request,
    text,
    thinking,
    tool_use,
)


class Target(NamedTuple):
    profile: str
    model: str
    appends: bool | None = False
    """Whether it takes a change of system prompt or tools as a new message. None if not each."""

    @property
    def signer(self):
        return "claude" if self.profile in CLAUDE_PROFILES else self.profile


CLAUDE_PROFILES = ("anthropic", "foundry")
TARGETS = (
    Target("anthropic", "claude-sonnet-5-6", appends=True),
    Target("anthropic", "claude-opus-5-5", appends=True),
    Target("anthropic", "claude-sonnet-4-6"),
    Target("foundry", "claude-opus-5-6", appends=None),
    Target("generic", "lax"),
    Target("openai", "gpt-5.4"),
    Target("strict", "strict"),
)


class Move(NamedTuple):
    """What the endpoint does with one request."""

    kind: str = "answer"
    thinks: bool = True
    calls: tuple[str, ...] = ()
    fault: str | None = None
    at: str = "message_stop"
    steers: bool = False
    """Whether the user writes again while the request is under way."""


KINDS = ("answer", "empty", "blank", "refusal", "max_tokens", "bad_arguments", "search", "pause")
STREAM_FAULTS = ("cut", "drop", "error", "bad_frame")
ERRORS = {
    "400": Raw.error(400, "invalid_request_error", "No"),
    "too_long": Raw.error(400, "invalid_request_error", "prompt is too long"),
    "429": Raw.error(429, "rate_limit_error", "Slow down", {"retry-after": "0"}),
    "500": Raw.error(500, "api_error", "Failed", {"retry-after": "0"}),
}
# What an endpoint may come to refuse, and what it may say: nothing known, or something misleading.
DISLIKES = ("thinking", "system", "image", "server_tool_use")
WORDINGS = ("No", "Ungültige Anfrage", "invalid beta flag", "bad signature", "Unsupported schema")
# What a sub-agent calls, by its parent's request. None stands for an error from its endpoint.
_ERRANDS = ((), ("plain", "guarded"), None, ("outside", "failing"), ("guarded",), ("interrupted",))
_STOP_REASONS = {"refusal": "refusal", "max_tokens": "max_tokens", "pause": "pause_turn"}
_RESPONSES_EVENTS = {
    "message_start": "response.created",
    "content_block_stop": "response.output_item.done",
    "message_delta": -1,
    "message_stop": -1,
}


class Grudge(NamedTuple):
    """A refusal of every request that holds one thing, with scrambled words and numbering."""

    dislike: str
    wording: str
    shift: int | None
    """How far the index is off. With None, it names no message."""

    def against(self, body):
        if "input" in body:
            disliked = {"thinking": '"encrypted_content": ', "image": '"input_image"'}
            is_held = disliked.get(self.dislike, "\0") in json.dumps(body["input"])
            return self.wording if is_held else None
        for at, message in enumerate(body["messages"]):
            if self.dislike in (message["role"], *(block["type"] for block in message["content"])):
                path = "" if self.shift is None else f"messages.{max(at + self.shift, 0)}: "
                return path + self.wording
        return None


@dataclass
class Sent:
    """One request, and what it was answered with."""

    number: int
    target: Target
    setup: tuple
    blocks: list
    move: Move
    reply: list

    @property
    def is_paused(self):
        return bool(_open_searches(self.blocks))


class World(ExitStack):
    def __init__(self):
        super().__init__()
        self.clock = count(1)
        self.servers = {}
        for profile in (*CLAUDE_PROFILES, "generic", "strict"):
            server = self.enter_context(ScriptedEndpoint(checks=profile in CLAUDE_PROFILES))
            server.cautious, server.responder = True, partial(self._respond, profile)
            server.profile = profile
            self.servers[profile] = server
        self.servers["openai"] = server = self.enter_context(ScriptedResponses())
        server.responder = partial(self._respond, "openai")
        self.servers["children"] = server = self.enter_context(ScriptedEndpoint())
        server.cautious, server.responder = True, _respond_to_a_child
        self.begin([], None, None)

    def begin(self, moves, cancel, steer):
        self.moves, self.cancel, self.steer = deque(moves), cancel, steer
        self.sent, self.summaries, self.faults = [], [], []
        self.grudge = None
        for server in self.servers.values():
            server.requests.clear()
            server.refusals.clear()

    @property
    def refusals(self):
        return [refusal for server in self.servers.values() for refusal in server.refusals]

    def settings(self, target):
        url = self.servers[target.profile].url
        settings = {"provider": "anthropic", "base_url": url, "model": target.model}
        if target.profile == "openai":
            return settings | {"provider": "openai", "base_url": f"{url}/v1"}
        return settings | {"profile": target.profile}

    def _respond(self, profile, request):
        body, number = request.body, next(self.clock)
        if self.faults and b'"thinking":"","signature":""' in request.data:
            return ERRORS["400"]  # A guess of the last resort, and the wrong one here.
        try:
            if profile not in (*CLAUDE_PROFILES, "openai"):
                _check_foreign(body, profile)
        except Refusal as refusal:
            self.servers[profile].refusals.append(str(refusal))
            return ERRORS["400"]
        if self.grudge and (words := self.grudge.against(body)):
            self.faults.append((number, "scrambled"))
            return Raw.error(400, "invalid_request_error", words)
        move = self.moves.popleft() if self.moves else Move()
        if b"Write only the summary" in request.data:
            self.summaries.append(number)
            blocks, stop_reason = [text("The gist.")], None
        else:
            target = next(each for each in TARGETS if each.model == body["model"])
            blocks, stop_reason = _reply(move, number, profile, body)
            if profile == "openai":
                blocks = self.servers[profile].response(Script(blocks), request)["output"]
            system = body.get("system", body.get("instructions"))
            setup = _unmarked(system), _unmarked(body.get("tools"))
            self.sent.append(Sent(number, target, setup, _flat(body), move, blocks))
            if move.steers:
                self.steer()
        if move.fault:
            self.faults.append((number, move.fault))
        if move.fault in ERRORS:
            return ERRORS[move.fault]
        if move.fault == "stall":
            self.cancel()
        at = move.at if blocks else "message_stop"
        at = _RESPONSES_EVENTS[at] if profile == "openai" else at
        fields = {"id": str(number)}
        return Script(blocks, stop_reason, fields=fields, fault=move.fault, at=at, delta_size=16)


def _respond_to_a_child(request):
    """One round of calls, and then an answer."""
    first, *rest = request.body["messages"]
    tool, n = first["content"][-1]["text"].split()
    calls = _ERRANDS[sum(map(int, n.split("."))) % len(_ERRANDS)]
    if calls is None:
        return ERRORS["400"]
    calls = () if rest else ("plain", "crashing", "guarded") if tool == "doomed_child" else calls
    blocks = [tool_use(name, {"n": f"{n}.{place}"}) for place, name in enumerate(calls)]
    return Script([thinking("A child's thought"), "A child's words", *blocks], delta_size=64)


def _reply(move, number, profile, body):
    """Each call's `n` is unique. Foreign ids are illegal on Claude, empty or repeated."""
    is_claude, tools = profile in CLAUDE_PROFILES, {each["name"] for each in body.get("tools", ())}
    signature = {"generic": f"foreign{number}", "strict": ""}.get(profile)
    blocks = [_search_result(call_id) for call_id in _open_searches(_flat(body))]
    blocks += [thinking(f"Thought {number}", signature)] if move.thinks else []
    if move.kind in ("search", "pause") and "web_search" in tools:
        call_id = f"srvtoolu_{number}"
        blocks.append({"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {}})
        if move.kind == "pause":
            return blocks, "pause_turn"
        blocks.append(_search_result(call_id))
    if move.kind != "empty":
        blocks.append(text("\n\n" if move.kind == "blank" else json.dumps({"value": number})))
    for place, name in enumerate(move.calls):
        arguments = '{"n": "' if move.kind == "bad_arguments" else {"n": f"{number}.{place}"}
        ids = (f"fn.{name}:{place}", "call_0", "")
        call_id = f"toolu_{number}_{place}" if is_claude else ids[number % 3]
        if name == "final_answer":
            arguments = {"value": number}
        elif name.endswith("child") and move.kind != "bad_arguments":
            arguments = {"task": f"{name} {number}.{place}"}
        blocks.append(tool_use(name, arguments, id=call_id))
    if move.calls and not is_claude:
        blocks.append(text("After the calls"))
    return blocks, None if move.kind == "pause" else _STOP_REASONS.get(move.kind)


def _flat(body):
    if "input" not in body:
        return flat(body)
    return [(item.get("role"), {"type": "message"} | item) for item in body["input"]]


def _unmarked(blocks):
    """A cache mark may move, since it is no part of the prefix."""
    if not isinstance(blocks, list):
        return blocks
    return [{key: each[key] for key in each if key != "cache_control"} for each in blocks]


def _open_searches(sent):
    blocks = [block for _, block in sent]
    answered = {block.get("tool_use_id") for block in blocks}
    return [b["id"] for b in blocks if b["type"] == "server_tool_use" and b["id"] not in answered]


def _search_result(call_id):
    return {"type": "web_search_tool_result", "tool_use_id": call_id, "content": []}


def _check_foreign(body, profile):
    """Claude's rules for calls and results, with this endpoint's own ids and thinking."""
    if extra := body.keys() - {"model", "max_tokens", "messages", "system", "tools", "stream"}:
        raise Refusal(f"{extra}: not taken here")
    messages = []
    for message in body["messages"]:
        kinds = [block["type"] for block in message["content"]]
        if profile == "strict" and "tool_use" in kinds and kinds[-1] != "tool_use":
            raise Refusal("text follows a call")
        messages.append(
            message | {"content": [_as_claudes(b, profile) for b in message["content"]]}
        )
    check_request(body | {"model": "claude-haiku-4-5", "messages": messages}, cautious=True)


def _as_claudes(block, profile):
    match block["type"]:
        case "text":
            return block
        case "thinking" if block["signature"][:7] == ("foreign" if profile == "generic" else ""):
            return text(block["thinking"])
        case "tool_use":
            return block | {"id": block["id"].encode().hex()}
        case "tool_result":
            return block | {"tool_use_id": block["tool_use_id"].encode().hex()}
    raise Refusal(f"{block}: not taken here")
