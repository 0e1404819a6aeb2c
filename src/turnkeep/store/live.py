"""Live events between processes. They pass through the store only while someone there follows."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, cast, get_args

import msgspec

from turnkeep.core.events import Event, JsonPreview
from turnkeep.core.usage import Usage
from turnkeep.store.channel import Attempt, Channel
from turnkeep.store.claims import Claim, Claims
from turnkeep.store.database import Database, Sql, batches
from turnkeep.store.poller import Poller
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.jsonio import Json, loads

_SECONDS = 0.02
_IDLE_SECONDS = 0.1
_EVENTS = {each.type: each for each in get_args(Event)}
_encode = msgspec.json.Encoder(enc_hook=repr).encode


@dataclass(slots=True)
class _Published:
    claim: Claim
    rows: int = 0
    attempt: int = -1
    events: int = 0


class Publisher:
    """Writes the events of this process's followed turns, in batches that are not fsynced."""

    def __init__(self, database: Database, poller: Poller) -> None:
        self._database, self._poller = database, poller
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._turns: dict[str, _Published] = {}

    @property
    def interval(self) -> float | None:
        return _SECONDS if self._turns else None

    def add(self, claim: Claim) -> None:
        if claim.token not in self._turns and (listen := claim.channel.on_follow):
            self._turns[claim.token] = _Published(claim)
            claim.channel.is_published = True
            listen()
            self._poller.watch(self, at_once=True)

    def poll(self) -> None:
        self._turns = {token: each for token, each in self._turns.items() if each.claim.is_held}
        news = [
            (turn, attempt, events)
            for turn in self._turns.values()
            for attempt in turn.claim.channel.attempts
            if attempt.number >= turn.attempt
            and (events := attempt.events[turn.events if attempt.number == turn.attempt else 0 :])
        ]
        if not news:
            return
        places: dict[str, tuple[int, int, int]] = {}
        with self._database.transaction(write=True, durable=False) as sql:
            for turn, attempt, events in news:
                rows, number, count = places.get(turn.claim.token) or (
                    turn.rows,
                    turn.attempt,
                    turn.events,
                )
                if attempt.number != number:
                    statement = "DELETE FROM turnkeep_live WHERE session = ? AND attempt < ?"
                    sql.execute(statement, (turn.claim.session_key, attempt.number - 1))
                    count = 0
                _insert(sql, turn.claim, rows + 1, attempt, count, events)
                places[turn.claim.token] = rows + 1, attempt.number, count + len(events)
        for token, place in places.items():
            turn = self._turns[token]
            turn.rows, turn.attempt, turn.events = place


def _insert(
    sql: Sql, claim: Claim, row: int, attempt: Attempt, start: int, events: list[Event]
) -> None:
    about = attempt.turn, attempt.id, attempt.round, attempt.number, attempt.previous_length
    data = _encode([about, start, [*map(_packed, events)]]).decode()
    sql.execute(
        "INSERT INTO turnkeep_live SELECT session, token, ?, ?, ? FROM turnkeep_claims"
        " WHERE session = ? AND token = ? ON CONFLICT DO NOTHING",
        (row, attempt.number, data, claim.session_key, claim.token),
    )


@dataclass(slots=True)
class _Mirrored:
    channel: Channel
    state: object = None
    token: str | None = None
    row: int = 0
    previews: dict[str, JsonPreview] = field(default_factory=dict)


class Mirror:
    """Fills this process's channels with what writers elsewhere publish."""

    def __init__(self, database: Database, claims: Claims, poller: Poller) -> None:
        self._database, self._claims, self._poller = database, claims, poller
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._sessions: dict[str, _Mirrored] = {}
        self._added: list[tuple[str, Channel]] = []
        self._cost, self._is_all_here = 0.0, False

    @property
    def interval(self) -> float | None:
        """With very many sessions it looks less often, and so takes a fifth of a core at most."""
        seconds = _IDLE_SECONDS if self._is_all_here and not self._added else _SECONDS
        return max(seconds, 5 * self._cost) if self._sessions or self._added else None

    def add(self, session_key: str, channel: Channel) -> None:
        """Until it has no follower left."""
        self._added.append((session_key, channel))
        self._poller.watch(self)

    def poll(self) -> None:
        began = time.thread_time()
        self._look()
        self._cost = time.thread_time() - began

    def _look(self) -> None:
        while self._added:
            key, channel = self._added.pop()
            if key not in self._sessions or self._sessions[key].channel is not channel:
                self._sessions[key] = _Mirrored(channel)
        self._sessions = {k: each for k, each in self._sessions.items() if each.channel.followers}
        # A writer in this process fills the channel itself.
        keys = [key for key, each in self._sessions.items() if not each.channel.on_follow]
        self._is_all_here = not keys
        if not keys:
            return
        with self._database.transaction(write=False) as sql:
            states = self._states(sql, keys)
            writing = [key for key, state in states.items() if state[0]]
            for key in writing:
                if (each := self._sessions[key]).token != states[key][0]:
                    each.token, each.row = states[key][0], 0
            for key, row, data in self._rows(sql, [key for key in writing if states[key][1]]):
                self._take(self._sessions[key], row, data)
        for key in keys:
            each, state = self._sessions[key], states.get(key, ())
            # Once events arrive, they tell of new entries.
            if (state := state[:-1] if each.row else state) != each.state:
                each.state = state
                each.channel.changed()
        elsewhere = (key for key in writing if not self._claims.is_mine(states[key][0]))
        if unaware := [key for key in elsewhere if not states[key][1]]:
            self._claims.mark_followed(unaware)

    def _states(self, sql: Sql, keys: list[str]) -> dict[str, tuple[Any, ...]]:
        is_alive = self._claims.is_alive(sql)
        states: dict[str, tuple[Any, ...]] = {}
        for marks, batch in batches(keys):
            rows = sql.execute(
                "SELECT key, token, followed, status, s.request_id, queued, head"
                " FROM turnkeep_sessions s LEFT JOIN turnkeep_claims c"
                f" ON c.session = s.key AND {is_alive} WHERE key IN ({marks})",
                batch,
            )
            states |= {row[0]: tuple(row[1:]) for row in rows.fetchall()}
        return states

    def _rows(self, sql: Sql, keys: list[str]) -> list[Any]:
        rows = []
        for _, batch in batches(keys):
            news = " OR ".join(["(session = ? AND token = ? AND number > ?)"] * len(batch))
            places = [(key, self._sessions[key].token, self._sessions[key].row) for key in batch]
            rows += sql.execute(
                f"SELECT session, number, data FROM turnkeep_live WHERE {news} ORDER BY number",
                [value for place in places for value in place],
            ).fetchall()
        return rows

    def _take(self, each: _Mirrored, row: int, data: str) -> None:
        channel, (about, start, events) = each.channel, loads(data)
        if channel.on_follow:
            return
        if not each.row or not channel.attempts or channel.attempts[-1].number != about[3]:
            each.previews = {}
            channel.begin(Attempt(*about))
        each.row, known = row, channel.attempts[-1].events
        if start == len(known):
            known += [_unpacked(event, each.previews) for event in events]
            channel.wake()
        else:  # Events were lost, as in a crash of the server. The entries have the rest.
            channel.changed()


def _packed(event: Event) -> Json:
    match event.type:
        case "tool_input":  # Without its preview, which would make a stream of them quadratic.
            piece = {"call_id": event.call_id, "name": event.name, "text": event.text}
            return {"type": event.type, "round": event.round, **piece}
        case "subagent":
            inner = _packed(event.event)
            return {
                "type": event.type,
                "round": event.round,
                "call_id": event.call_id,
                "event": inner,
            }
        case "progress":
            try:
                _encode(event.data)
            except (ValueError, TypeError, RecursionError):  # It must not hold up the others.
                return replace(event, data=ascii(event.data)).to_dict() | {"round": event.round}
    return event.to_dict()


def _unpacked(given: Json, previews: dict[str, JsonPreview]) -> Event:
    event: Event
    match kind := given.pop("type"):
        case "tool_input":
            fresh = JsonPreview(given["call_id"], given["name"])
            event = previews.setdefault(given["call_id"], fresh).add(given["text"])
            event.round = given["round"]
            return event
        case "subagent":
            given["event"] = _unpacked(given["event"], previews)
        case "round_end":
            given["usage"] = Usage.from_dict(given["usage"])
    return cast(Event, _EVENTS[kind](**given))
