"""The libraries that store every step, as clients.py describes a client.

Each has its cheapest documented way: whole replies and no stream, no tracing, and aiohttp where it
takes a client. turnkeep has its defaults, so it reads a stream.

Given no prompt, each goes on with a session whose process died, in the way that it documents.
"""

from contextlib import ExitStack, closing
from urllib.parse import unquote

from clients import sdk_on_aiohttp, turnkeep_agent
from peer_clients import pydantic_ai_agent
from workloads import KEY, MODEL

_GO_ON = "Go on."


def _schema(store):
    """None for SQLite."""
    return unquote(store).partition("search_path=")[2] or None


def _alchemy_url(store):
    return store.replace("postgresql:", "postgresql+psycopg:")


def _asyncpg(store):
    """The address and the options."""
    return store.partition("?")[0], {"server_settings": {"search_path": _schema(store)}}


def turnkeep_sync(url, tool, store):
    agent = turnkeep_agent(url, tool, store)

    def ask(prompt, session):
        session = agent.session(session)
        return (session.send(prompt) if prompt else session.resume()).text

    return ask


def turnkeep_async(url, tool, store):
    agent = turnkeep_agent(url, tool, store)

    async def ask(prompt, session):
        session = await agent.asession(session)
        return (await (session.asend(prompt) if prompt else session.aresume())).text

    return ask


def _langgraph(url, tool, saver):
    """With deepagents' state, which stores the change of each step and not the whole history."""
    from deepagents import DeepAgentState
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    def arguments(prompt, session):
        config = {"configurable": {"thread_id": session}, "recursion_limit": 1000}
        given = prompt and {"messages": [("user", prompt)]}
        return {"input": given, "config": config, "durability": "sync"}

    model = ChatAnthropic(model=MODEL, api_key=KEY, base_url=url, max_tokens=4096)
    return create_agent(model, [tool], checkpointer=saver, state_schema=DeepAgentState), arguments


def langgraph_sync(url, tool, store):
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    opened = (PostgresSaver if _schema(store) else SqliteSaver).from_conn_string(store)
    (saver := opened.__enter__()).setup()
    agent, arguments = _langgraph(url, tool, saver)

    def ask(prompt, session, opened=opened):
        return agent.invoke(**arguments(prompt, session))["messages"][-1].text

    return ask


async def langgraph_async(url, tool, store):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    opened = (AsyncPostgresSaver if _schema(store) else AsyncSqliteSaver).from_conn_string(store)
    await (saver := await opened.__aenter__()).setup()
    agent, arguments = _langgraph(url, tool, saver)

    async def ask(prompt, session, opened=opened):
        return (await agent.ainvoke(**arguments(prompt, session)))["messages"][-1].text

    return ask


def _agno(url, tool, store, sqlite, postgres, **client):
    from agno.agent import Agent
    from agno.models.anthropic import Claude

    if schema := _schema(store):
        database = postgres(db_url=_alchemy_url(store), db_schema=schema)
    else:
        database = sqlite(db_file=store)
    model = Claude(id=MODEL, api_key=KEY, client_params={"base_url": url}, **client)
    options = {"checkpoint": "tool-batch", "add_history_to_context": True, "telemetry": False}
    return Agent(id="agent", model=model, tools=[tool], db=database, **options)


def agno_sync(url, tool, store):
    from agno.db.postgres import PostgresDb
    from agno.db.sqlite import SqliteDb

    agent = _agno(url, tool, store, SqliteDb, PostgresDb)

    def ask(prompt, session):
        ids = {"session_id": session, "run_id": session}
        return (agent.run(prompt, **ids) if prompt else agent.continue_run(**ids)).content

    return ask


def agno_async(url, tool, store):
    from agno.db.postgres import AsyncPostgresDb
    from agno.db.sqlite import AsyncSqliteDb

    agent = _agno(
        url, tool, store, AsyncSqliteDb, AsyncPostgresDb, async_client=sdk_on_aiohttp(url)
    )

    async def ask(prompt, session):
        ids = {"session_id": session, "run_id": session}
        return (await (agent.arun(prompt, **ids) if prompt else agent.acontinue_run(**ids))).content

    return ask


async def openai_agents(url, tool, store):
    """It speaks OpenAI's Responses API. Its sync API only wraps this one."""
    import agents
    import openai
    from agents.extensions.memory import SQLAlchemySession
    from sqlalchemy.ext.asyncio import create_async_engine

    agents.set_tracing_disabled(True)
    http_client = openai.DefaultAioHttpClient()
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http_client)
    model = agents.OpenAIResponsesModel(MODEL, client)
    agent = agents.Agent("agent", model=model, tools=[agents.function_tool(tool)])
    if _schema(store):
        address, options = _asyncpg(store)
        address = address.replace("postgresql:", "postgresql+asyncpg:")
        engine = create_async_engine(address, connect_args=options)
        await SQLAlchemySession("first", engine=engine, create_tables=True).get_items()

    async def ask(prompt, session):
        with ExitStack() as stack:
            if _schema(store):
                session = SQLAlchemySession(session, engine=engine)
            else:
                session = stack.enter_context(closing(agents.SQLiteSession(session, store)))
            run = await agents.Runner.run(agent, prompt or _GO_ON, session=session, max_turns=1000)
        return run.final_output

    return ask


def dbos(url, tool, store):
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    where = {"system_database_url": f"sqlite:///{store}"}
    if schema := _schema(store):
        where = {"system_database_url": store, "dbos_system_schema": schema}
    DBOS(config={"name": "benchmark", "application_version": "1", **where})
    step = DBOS.step()(tool)
    agent, options = pydantic_ai_agent(url, step, name="agent", capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def turn(prompt):
        return (await agent.run(prompt, **options)).output

    DBOS.launch()  # This takes up the workflows that a dead process left.

    async def ask(prompt, session):
        if not prompt:
            return await (await DBOS.retrieve_workflow_async(session)).get_result()
        with SetWorkflowID(session):
            return await turn(prompt)

    return ask


async def harness(url, tool, store):
    import asyncpg
    from pydantic_ai_harness import step_persistence as steps

    if _schema(store):
        address, options = _asyncpg(store)
        pool = await asyncpg.create_pool(address, min_size=1, **options)
        kept = steps.PostgresStepStore(pool)
    else:
        kept = steps.SqliteStepStore(database=store)
    agent, limits = pydantic_ai_agent(url, tool, capabilities=[steps.StepPersistence(store=kept)])

    async def ask(prompt, session):
        history = None
        if not prompt:
            run = (await kept.list_runs(conversation_id=session))[-1]
            history = await steps.continue_run(kept, run_id=run.run_id)
        done = await agent.run(prompt, message_history=history, conversation_id=session, **limits)
        return done.output

    return ask
