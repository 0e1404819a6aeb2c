"""One open session: its turns as updates, and its pauses as questions."""

import asyncio
import base64
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from acp import schema

from turnkeep import (
    Agent,
    Attachment,
    Event,
    Message,
    ProviderRequestCancelled,
    Session,
    SessionBusy,
    ToolCall,
    ToolError,
    TurnkeepError,
    Usage,
)
from turnkeep.acp.calls import Calls
from turnkeep.acp.editor import Choice, Editor
from turnkeep.core.messages import as_text
from turnkeep.toolsets import McpTools, Workspace
from turnkeep.util.threads import in_thread, is_cancelling

StopReason = Literal["end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled"]

_STOP_REASONS: dict[str, StopReason] = {
    "max_tokens": "max_tokens",
    "context_window": "max_tokens",
    "refusal": "refusal",
}
_DISCARDED = "\n\n*That reply broke off. It starts again here.*\n\n"


class Opened(NamedTuple):
    agent: Agent
    session: Session
    workspace: Workspace
    mcp: McpTools | None


class Conversation:
    def __init__(self, opened: Opened, editor: Editor) -> None:
        self.opened, self.editor, self.id = opened, editor, editor.session_id
        self._session, self._workspace = opened.session, opened.workspace
        self._workspace.buffers = editor
        self._calls = Calls(editor, self._workspace.folder)
        self._turn: asyncio.Task[StopReason] | None = None
        self._introducing: asyncio.Task[None] | None = None
        self._title = self._session.title

    def introduce_after_this_request(self) -> None:
        """An editor drops updates for a session whose id it has not been given yet."""

        def begin(_: object) -> None:
            self._introducing = asyncio.create_task(self._introduce())

        if request := asyncio.current_task():
            request.add_done_callback(begin)

    async def run(self, text: str, attachments: list[Attachment]) -> StopReason:
        if self._turn:
            raise SessionBusy("This session is still answering. Wait, or cancel that first.")
        self._turn = asyncio.create_task(self._run(text, attachments))
        try:
            return await self._turn
        except (asyncio.CancelledError, ProviderRequestCancelled):
            if is_cancelling():  # It is the request itself that was cancelled.
                raise
            return "cancelled"
        finally:
            self._turn = None
            await self._calls.abandon()
            if (title := self._session.title) != self._title:
                self._title = title
                await self.editor.send(schema.SessionInfoUpdate(title=title))

    def cancel(self) -> None:
        if self._turn and not self._turn.cancelling():
            self._turn.cancel()

    async def close(self) -> None:
        if turn := self._turn:
            self.cancel()
            await asyncio.wait([turn])
        await in_thread(self._workspace.close)
        if self.opened.mcp:
            await self.opened.mcp.aclose()
        await self.opened.agent.aclose()

    async def show_history(self) -> None:
        for message in (messages := await self._session.amessages()):
            metadata = message["metadata"]
            if message["role"] == "user" and "nudge" not in metadata:
                for block in await self._blocks(message):
                    await self.editor.send(schema.UserMessageChunk(content=block))
            elif message["role"] == "assistant":
                if thought := metadata.get("reasoning"):
                    await self.editor.think(thought)
                if message["content"]:
                    await self.editor.say(message["content"])
                for call in metadata.get("tool_calls", ()):
                    await self._calls.start(call["id"], call["name"], call["input"])
            elif message["role"] == "tool":
                is_error = metadata.get("is_error", False)
                await self._calls.end(metadata["tool_call_id"], message["content"], is_error)
        await self._calls.abandon()
        await self._show_usage(messages)

    async def _introduce(self) -> None:
        workspace, mcp = self._workspace, self.opened.mcp
        commands = await in_thread(lambda: workspace.commands)
        listed = [
            schema.AvailableCommand(name=name, description=each.description)
            for name, each in commands.items()
        ]
        await self.editor.send(schema.AvailableCommandsUpdate(available_commands=listed))
        for warning in (*workspace.warnings, *(mcp.warnings if mcp else ())):
            await self.editor.notify(warning)

    async def _run(self, text: str, attachments: list[Attachment]) -> StopReason:
        prompt = await in_thread(self._workspace.expand, text)
        reason = await self._stream(prompt, attachments=attachments)
        while reason != "max_turn_requests" and (pending := await self._session.apending()):
            try:
                for call in pending:
                    await self._settle(call)
            except (asyncio.CancelledError, ProviderRequestCancelled):
                await self._session.acancel()  # Or the calls would go on waiting in the store.
                raise
            reason = await self._stream(None)
        return reason

    async def _stream(self, prompt: str | None, **options: Any) -> StopReason:
        reason: StopReason = "end_turn"
        async with self._session.astream(prompt, discards=True, **options) as stream:
            async for event in stream:
                await self._show(event)
                if event.type == "notice" and event.kind == "limit":
                    reason = "max_turn_requests"
                elif event.type == "done":
                    reason = _STOP_REASONS.get(event.reply.stop_reason, reason)
        return reason

    async def _show(self, event: Event) -> None:
        match event.type:
            case "text":
                await self.editor.say(event.text)
            case "reasoning":
                await self.editor.think(event.text)
            case "tool_call":
                await self._calls.start(event.call_id, event.name, event.input)
            case "progress":
                await self._calls.progress(event.call_id, event.data)
            case "subagent":
                await self._calls.child_event(event.call_id, event.event)
            case "tool_result":
                await self._calls.end(event.call_id, event.content, event.is_error)
            case "discard":  # The protocol cannot take text back.
                await self.editor.say(_DISCARDED)
            case "notice" if event.kind != "progress":
                await self.editor.notify(event.text)
            case "done":
                await self._show_usage(event.reply.messages)

    async def _settle(self, call: ToolCall) -> None:
        if call.waits_for == "result":
            await self._session.aanswer(call.call_id, ToolError("This tool has no function here."))
            return
        review = await in_thread(self._workspace.review, call)
        choice: str | None = "allow_once"
        if not review.is_allowed:
            choices: dict[Choice, str] = {"allow_once": "Allow"}
            if review.rules:
                choices["allow_always"] = f"Always allow {review.offer} in this project"
            question = await self._calls.question(call, review)
            choice = await self.editor.ask(question, {**choices, "reject_once": "Deny"})
        if choice is None:
            raise ProviderRequestCancelled("Cancelled.")
        if choice == "allow_always":
            await in_thread(lambda: self._workspace.permissions.allow(*review.rules, save=True))
        is_allowed = choice in ("allow_once", "allow_always")
        await self._session.adecide(call.call_id, is_allowed)
        await self._calls.decided(call.call_id, is_allowed)

    async def _show_usage(self, messages: list[Message]) -> None:
        replies = [each["metadata"] for each in messages if "session_usage" in each["metadata"]]
        if not (replies and (size := replies[-1].get("context_window"))):
            return
        used = Usage.from_dict(replies[-1].get("usage")).total_tokens or 0
        dollars = (await in_thread(lambda: self._session.usage)).cost
        cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD")
        await self.editor.send(schema.UsageUpdate(used=used, size=size, cost=cost))

    async def _blocks(self, message: Message) -> list[Any]:
        text = as_text(message["content"], named=False)
        blocks: list[Any] = [schema.TextContentBlock(text=text)] if text else []
        for asset in message["metadata"].get("attachments", ()):
            if (kind := asset["media_type"] or "").startswith("image/"):
                with suppress(TurnkeepError):  # It may be only a URL.
                    data = base64.b64encode(await self._session.assets.aread(asset["id"])).decode()
                    blocks.append(schema.ImageContentBlock(data=data, mime_type=kind))
        return blocks
