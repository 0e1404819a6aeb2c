"""A chat service in which any worker can take any session. docs/storage.md shows it in use.

    pip install ".[postgres]" starlette uvicorn
    STORE=postgresql://... uvicorn --app-dir examples/service --workers 4 app:app

It trusts the X-User header, so run it behind something that sets that from a login.
"""

import json
import os
from contextlib import asynccontextmanager

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from turnkeep import Agent, TurnkeepError

STATUS = {"config": 400, "session_not_found": 404, "session_busy": 409, "store": 503}
MAX_BODY_BYTES = 1024 * 1024

agent = Agent(store=os.environ.get("STORE", "service.db"), system="Be brief.")


class Turn(msgspec.Struct):
    prompt: str
    idempotency_key: str | None = None


def user_of(request):
    if user := request.headers.get("x-user"):
        return user
    raise HTTPException(401, "Send an X-User header.")


def session_of(request, *, create=False):
    return agent.asession(request.path_params["id"], owner=user_of(request), create=create)


async def turn_of(request):
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HTTPException(413)
    try:
        return msgspec.json.decode(body, type=Turn)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, str(error)) from None


async def send(request):
    """Streams the turn. It is detached, so a client that drops out finds the answer stored."""
    turn, session = await turn_of(request), await session_of(request, create=True)
    stream = session.astream(turn.prompt, idempotency_key=turn.idempotency_key, detach=True)
    first = await anext(stream)  # An early failure, such as a busy session, still gets a status.

    async def frames():
        async with stream:
            yield frame(first.to_dict())
            try:
                async for event in stream:
                    yield frame(event.to_dict())
            except TurnkeepError as error:
                yield frame({"type": "error", **error.to_dict()})

    headers = {"x-request-id": stream.request_id}
    return StreamingResponse(frames(), headers=headers, media_type="text/event-stream")


def frame(event):
    return f"data: {json.dumps(event)}\n\n"


async def cancel(request):
    """Reaches the turn in whichever worker runs it. Only the turn's reader was told its id."""
    return JSONResponse({"cancelled": await agent.acancel(request.path_params["id"])})


async def show(request):
    return JSONResponse(await (await session_of(request)).amessages())


async def search(request):
    query = request.query_params.get("q")
    return JSONResponse(await agent.sessions.alist(owner=user_of(request), query=query))


def failed(_, error):
    return JSONResponse({"error": error.to_dict()}, STATUS.get(error.category, 502))


@asynccontextmanager
async def lifespan(_):
    async with agent:  # At shutdown it lets detached turns finish.
        yield


app = Starlette(
    routes=[
        Route("/sessions", search),
        Route("/sessions/{id}", show),
        Route("/sessions/{id}/turns", send, methods=["POST"]),
        Route("/requests/{id}/cancel", cancel, methods=["POST"]),
    ],
    exception_handlers={TurnkeepError: failed},
    lifespan=lifespan,
)
