"""The server's routes, called in the worker with no socket between."""

import json
from base64 import b64encode
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
from wide.jobs import OWNER

from turnkeep.server import create_app


@asynccontextmanager
async def _client(agent, order):
    """It, and the session's id as a browser knows it."""

    async def check(response):
        response.raise_for_status()

    app = create_app(agent, authenticate=lambda _: OWNER)
    options = {"base_url": "http://127.0.0.1", "event_hooks": {"response": [check]}}
    async with (
        app.lifespan(app),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app), **options) as client,
    ):
        yield client, order.session.partition(":")[2]


def _images(order):
    for name in order.attachments:
        yield f"data:image/jpeg;base64,{b64encode(Path(name).read_bytes()).decode()}"


def _text(stream, kind, field):
    """The stream's last pieces of text, joined."""
    lines = [line for line in stream.text.split("\n") if line.startswith("data: {")][-100:]
    events = (json.loads(line.removeprefix("data: ")) for line in lines)
    return "".join(event[field] for event in events if event["type"] == kind)


async def turn(api, agent, order):
    async with _client(agent, order) as (client, name):
        body = {"prompt": order.text, "attachments": [{"url": url} for url in _images(order)]}
        request = (await client.post(f"/sessions/{name}/turns", json=body)).json()
        stream = await client.get(f"/sessions/{name}/events", params=request)
        if '"approval"' in stream.text:
            for call in (await client.get(f"/sessions/{name}")).json()["pending"]:
                await client.post(f"/sessions/{name}/calls/{call['call_id']}", json={"allow": True})
            stream = await client.get(f"/sessions/{name}/events", params=request)
    return _text(stream, "text", "text")


async def vercel_turn(api, agent, order):
    files = [{"type": "file", "mediaType": "image/jpeg", "url": url} for url in _images(order)]
    message = {"id": "m", "role": "user", "parts": [*files, {"type": "text", "text": order.text}]}
    async with _client(agent, order) as (client, name):
        stream = await client.post("/vercel", json={"id": name, "messages": [message]})
    return _text(stream, "text-delta", "delta")


async def ag_ui_turn(api, agent, order):
    body = {"runId": "r", "messages": [{"id": "m", "role": "user", "content": order.text}]}
    async with _client(agent, order) as (client, name):
        stream = await client.post("/ag-ui", json=body | {"threadId": name})
    return _text(stream, "TEXT_MESSAGE_CONTENT", "delta")


async def _get(path, agent, order):
    async with _client(agent, order) as (client, name):
        return (await client.get(path.format(name))).text


async def read(api, agent, order):
    return await _get("/sessions/{}", agent, order)


async def vercel_read(api, agent, order):
    return await _get("/vercel/{}/messages", agent, order)


ROUTES = {
    "server": {"turn": turn, "read": read},
    "vercel": {"turn": vercel_turn, "read": vercel_read},
    "ag-ui": {"turn": ag_ui_turn},
}
