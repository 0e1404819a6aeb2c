"""The methods that an editor calls."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import acp
from acp import RequestError, schema

from turnkeep import Agent, Attachment, ConfigError, SessionNotFound, TurnkeepError
from turnkeep.acp import controls, prompts
from turnkeep.acp.conversation import Conversation, Opened
from turnkeep.acp.editor import Editor
from turnkeep.toolsets.mcp.servers import Server
from turnkeep.util.limits import MAX_PROMPT_BYTES
from turnkeep.util.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")
Open = Callable[[Path, str | None, list[Server]], Opened]
"""Opens a session in a folder, with the editor's MCP servers. With no id, a new one."""

_PAGE = 100
_INVALID, _INTERNAL, _NOT_FOUND = -32602, -32603, -32002


def _explained(method: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """An editor shows an error's message, so that is where the cause goes."""

    @wraps(method)
    async def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await method(*arguments, **keywords)
        except TurnkeepError as error:
            code = {ConfigError: _INVALID, SessionNotFound: _NOT_FOUND}.get(type(error), _INTERNAL)
            raise RequestError(code, str(error), error.to_dict()) from None

    return call


class AcpAgent:
    def __init__(self, open: Open, stored: Agent | None, attachments: list[Attachment]) -> None:
        """`stored` lists the sessions. The attachments go with the first prompt."""
        self._open, self._stored, self._attachments = open, stored, attachments
        self._capabilities = schema.ClientCapabilities()
        self._conversations: dict[str, Conversation] = {}

    async def serve(self) -> None:
        """Until standard input ends."""
        reader, writer = await acp.stdio_streams(limit=2 * MAX_PROMPT_BYTES)
        if sys.platform != "win32":
            # The SDK has its own copies. No tool or child process can now disturb the protocol.
            os.dup2(2, 1)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        try:
            await acp.run_agent(cast(acp.Agent, self), writer, reader)
        finally:
            await asyncio.gather(*(each.close() for each in self._conversations.values()))

    def on_connect(self, conn: acp.Client) -> None:
        self._client = conn

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        self._capabilities = client_capabilities or self._capabilities
        abilities = ("close", "list", "resume") if self._stored else ("close",)
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="turnkeep", version=version("turnkeep")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=self._stored is not None,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True),
                session_capabilities=schema.SessionCapabilities.model_validate(
                    {name: {} for name in abilities}
                ),
            ),
        )

    @_explained
    async def new_session(self, **request: Any) -> schema.NewSessionResponse:
        conversation = await self._begin(None, **request)
        return schema.NewSessionResponse(session_id=conversation.id, **await _state(conversation))

    @_explained
    async def load_session(self, **request: Any) -> schema.LoadSessionResponse:
        conversation = await self._begin(**request)
        await conversation.show_history()
        return schema.LoadSessionResponse(**await _state(conversation))

    @_explained
    async def resume_session(self, **request: Any) -> schema.ResumeSessionResponse:
        return schema.ResumeSessionResponse(**await _state(await self._begin(**request)))

    @_explained
    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        conversation = self._find(session_id)
        del self._conversations[session_id]
        await conversation.close()
        return schema.CloseSessionResponse()

    @_explained
    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        folder = cwd and os.path.realpath(cwd)
        page = await self._store.sessions.alist(
            owner=None, folder=folder, limit=_PAGE, after=cursor
        )
        sessions = [
            schema.SessionInfo(
                session_id=each["id"], cwd=where, title=each["title"], updated_at=each["updated"]
            )
            for each in page
            if each["title"] and (where := each["folder"])  # One with no title has no prompt.
        ]
        following = page[-1]["id"] if len(page) == _PAGE else None
        return schema.ListSessionsResponse(sessions=sessions, next_cursor=following)

    @_explained
    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        conversation = self._find(session_id)
        text, attachments = prompts.read(prompt)
        first, self._attachments = self._attachments, []
        reason = await conversation.run(text, [*first, *attachments])
        return schema.PromptResponse(stop_reason=reason)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if conversation := self._conversations.get(session_id):
            conversation.cancel()

    @_explained
    async def set_session_mode(
        self, session_id: str, mode_id: str, **_: Any
    ) -> schema.SetSessionModeResponse:
        conversation = self._find(session_id)
        await controls.change(conversation.opened, "mode", mode_id)
        options = await controls.options(conversation.opened)
        await conversation.editor.send(schema.ConfigOptionUpdate(config_options=options))
        return schema.SetSessionModeResponse()

    @_explained
    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        conversation = self._find(session_id)
        await controls.change(conversation.opened, config_id, value)
        if config_id == "mode":
            await conversation.editor.send(schema.CurrentModeUpdate(current_mode_id=str(value)))
        options = await controls.options(conversation.opened)
        return schema.SetSessionConfigOptionResponse(config_options=options)

    @property
    def _store(self) -> Agent:
        if self._stored is None:
            raise ConfigError("No session is stored. Start turnkeep acp without --no-store.")
        return self._stored

    def _find(self, session_id: str) -> Conversation:
        if session_id not in self._conversations:
            raise SessionNotFound(f"Session {session_id!r} is not open. Load it first.")
        return self._conversations[session_id]

    async def _begin(
        self,
        session_id: str | None,
        cwd: str,
        mcp_servers: list[Any] | None = None,
        config_options: list[Any] | None = None,
        **_: Any,
    ) -> Conversation:
        if not Path(cwd).is_absolute():
            raise ConfigError(f"A session's cwd is an absolute path, not {cwd!r}.")
        if session_id is not None:
            await self._store.sessions.aget(session_id)  # To be loaded, it must not be created.
        servers = [_server(each, cwd) for each in mcp_servers or ()]
        opened = await in_thread(self._open, Path(cwd), session_id, servers)
        editor = Editor(self._client, self._capabilities, opened.session.id or os.urandom(6).hex())
        conversation = Conversation(opened, editor)
        earlier = self._conversations.get(conversation.id)
        self._conversations[conversation.id] = conversation
        if earlier:
            await earlier.close()
        for option in config_options or ():
            await controls.change(opened, option.config_id, option.value)
        conversation.introduce_after_this_request()
        return conversation


async def _state(conversation: Conversation) -> dict[str, Any]:
    opened = conversation.opened
    return {"modes": controls.modes(opened), "config_options": await controls.options(opened)}


def _server(given: Any, cwd: str) -> Server:
    """The editor has filled in its variables already, so each value stands as it is."""
    match given:
        case schema.McpServerStdio(name=name, command=command, args=args):
            env = {each.name: each.value for each in given.env}
            return Server(name=name, command=command, args=args, env=env, cwd=cwd)
        case schema.HttpMcpServer(name=name, url=url):
            return Server(name=name, url=url, headers={h.name: h.value for h in given.headers})
    raise ConfigError(f"MCP server {given.name!r} is of type {given.type}. Use stdio or http.")
