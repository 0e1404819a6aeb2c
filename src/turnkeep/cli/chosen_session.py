"""Opening the session that the flags choose, with their settings as its overrides."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from turnkeep.core.errors import ConfigError, SessionNotFound

if TYPE_CHECKING:
    from turnkeep import Agent, Session
    from turnkeep.cli.flags import Flags
    from turnkeep.util.jsonio import Json

_SHORTEST_PREFIX = 3


def open_chosen(
    flags: Flags,
    agent: Agent,
    *,
    must_be_ready: bool = True,
    preferred: Collection[str] = (),
    folder: str | None = None,
) -> tuple[Agent, Session]:
    """A session stores no secret, so those go to the agent that is returned with it.

    --continue takes one of the `preferred` ids, if the folder has any.
    """
    values = flags.values()
    secrets = {key: values.pop(key) for key in list(values) if agent.settings[key].secret}
    session_id, owner, stored = _which(flags, agent, preferred, folder)
    if secrets:
        # A key belongs to the endpoint in force beside it, and beats a stored api_key_env.
        config = _rehearse(agent, stored, values).config
        agent = agent.derive(provider=config["provider"], base_url=config["base_url"], **secrets)
        values["api_key_env"] = None
    if must_be_ready:
        _rehearse(agent, stored, values).check_ready()
    session = agent.session(session_id, owner=owner, folder=folder)
    if flags.workspace and flags.system is None:
        from turnkeep.toolsets.workspace.workspace import SOURCE

        # The workspace's fragments must not displace a --system given in an earlier run.
        if earlier := [each for each in session.system if each.get("source") != SOURCE]:
            agent = agent.derive(system=flags.system_with(earlier))
            session = agent.session(session_id, owner=owner)
    if values:
        session.configure(**values)
    return agent, session


def open_stored(agent: Agent, session_id: str) -> Session:
    """Whoever can read the store's file may open any owner's session."""
    return agent.session(session_id, create=False, owner=agent.sessions.get(session_id)["owner"])


def whole_id(agent: Agent, typed: str) -> str:
    """The id that begins so, if no session has that very id. With none, what was typed."""
    with suppress(SessionNotFound):
        return agent.sessions.get(typed)["id"]
    listed = agent.sessions.list(limit=None) if len(typed) >= _SHORTEST_PREFIX else []
    found = [each["id"] for each in listed if each["id"].startswith(typed)]
    if len(found) > 1:
        raise ConfigError(f"Several ids begin with {typed!r}, such as {found[0]} and {found[1]}.")
    return found[0] if found else typed


def _which(
    flags: Flags, agent: Agent, preferred: Collection[str], folder: str | None
) -> tuple[str | None, str | None, Json]:
    """The session's id, owner and stored overrides."""
    from turnkeep.engine.edits import new_session_id

    if sum(map(bool, (flags.session_id, flags.latest, flags.no_store))) > 1:
        raise ConfigError("Give only one of --session, --continue and --no-store.")
    session_id = _latest_id(agent, preferred, folder) if flags.latest else flags.session_id
    if session_id is None:
        return None if flags.no_store else new_session_id(), None, {}
    try:
        stored = open_stored(agent, session_id)
    except SessionNotFound:
        return session_id, None, {}
    return session_id, stored.owner, stored.overrides


def _latest_id(agent: Agent, preferred: Collection[str], folder: str | None) -> str:
    latest = agent.sessions.list(folder=folder or str(Path.cwd()), limit=1000 if preferred else 50)
    if not latest:
        raise SessionNotFound("No session was begun in this folder. Leave out --continue.")
    # A run of the app that sent nothing leaves a session with no title.
    return min(latest, key=lambda each: (not each["title"], each["id"] not in preferred))["id"]


def _rehearse(agent: Agent, stored: Json, values: Json) -> Session:
    """The same settings on a session in memory, so that wrong ones leave nothing behind."""
    session = agent.session()
    session.configure(**{key: value for key, value in stored.items() if key in agent.settings})
    session.configure(**values)
    return session
