"""One contender on uvicorn: apps.py NAME MODEL_URL STORE SOCKET

Each has its SQLite store on, one async tool, and the SDK on aiohttp.
"""

import socket
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import uvicorn
from workloads import KEY, MODEL


async def work(text: str) -> str:
    """Do one step of the job."""
    return "ok"


def turnkeep(url, store):
    from clients import turnkeep_agent

    from turnkeep.server import create_app

    async def authenticate(request):
        return request.headers.get("x-user")

    agent = turnkeep_agent(url, work, store).derive(name="agent")
    return create_app(agent, authenticate=authenticate)


def pydantic_ai(url, store):
    from peer_clients import pydantic_ai_agent
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter
    from pydantic_ai_harness.conversation_store import SqliteConversationStore
    from starlette.applications import Starlette
    from starlette.routing import Route

    options = {
        "agent": pydantic_ai_agent(url, work, name="agent")[0],
        "conversation_store": SqliteConversationStore(database=store),
        "sdk_version": 7,
    }

    async def chat(request):
        owner = request.headers["x-user"]
        return await VercelAIAdapter.dispatch_request(request, conversation_scope=owner, **options)

    return Starlette(routes=[Route("/vercel", chat, methods=["POST"])])


def agno(url, store):
    from agno.agent import Agent
    from agno.db.sqlite import SqliteDb
    from agno.models.anthropic import Claude
    from agno.os import AgentOS
    from clients import sdk_on_aiohttp

    model = Claude(id=MODEL, api_key=KEY, async_client=sdk_on_aiohttp(url))
    options = {"add_history_to_context": True, "telemetry": False}
    agent = Agent(id="agent", model=model, tools=[work], db=SqliteDb(db_file=store), **options)
    return AgentOS(agents=[agent], telemetry=False).get_app()


if __name__ == "__main__":
    name, url, store, descriptor = sys.argv[1:]
    config = uvicorn.Config(globals()[name](url, store), log_level="error", backlog=4096)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])
