"""A session under any sequence of events. After each step, the promises must hold."""

import asyncio
import base64
import re
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from reliability.commits import failing_commit
from reliability.ledger import Ledger
from reliability.world import (
    DISLIKES,
    ERRORS,
    KINDS,
    STREAM_FAULTS,
    TARGETS,
    WORDINGS,
    Grudge,
    Move,
    World,
)
from support import ROOT

from turnkeep import (
    Agent,
    ConfigError,
    OutputError,
    ProviderError,
    ProviderRequestCancelled,
    StoreError,
    Tool,
    ToolContext,
    Toolset,
    TurnkeepError,
)
from turnkeep.toolsets import McpTools

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNgYGAAAAAEAAH2FzhVAAAAAElFTkSuQmCC"
)


@dataclass
class Answer:
    value: int


async def plain(n: str, context: ToolContext) -> str:
    context.value.ledger.ran(n)
    return n


def failing(n: str, context: ToolContext) -> str:
    context.value.ledger.ran(n)
    raise RuntimeError


async def guarded(n: str, context: ToolContext) -> str:
    context.value.ledger.ran(n, needs_approval=True)
    return n


async def interrupted(n: str, context: ToolContext) -> None:
    context.value.ledger.ran(n)
    context.value.cancel()
    await asyncio.Event().wait()


async def crashing(n: str, context: ToolContext) -> None:
    """A fork made now holds just what a kill would leave, and the machine goes on with that."""
    machine = context.value
    machine.survivor = await (await machine.agent.asession(machine.session.id)).afork()
    await interrupted(n, context)


def steering(n: str, context: ToolContext) -> None:
    context.value.ledger.ran(n)
    context.value.steer()


async def retooling(n: str, context: ToolContext) -> None:
    """Where the tools come from a Toolset, the next round has others."""
    machine = context.value
    machine.ledger.ran(n)
    if machine.offered:
        machine.ledger.note("setup")
        machine.tally["tools changed in mid-turn"] += 1
        machine.offered = machine.offered[1:]


CHILDREN = ("child", "doomed_child")
TOOLS = {
    tool.name: tool
    for tool in (
        *map(Tool, (plain, failing, interrupted, steering, retooling)),
        Tool(guarded, approval=True),
        Tool(crashing, sequential=True),
        Tool(name="outside"),
    )
}
TOOL_SETS = (
    (*TOOLS, *CHILDREN),
    ("plain", "guarded", "child", "retooling"),
    ("failing", "outside", "crashing"),
    (),
)
SYSTEMS = (None, "Be brief.", ["Be brief.", "Answer in French."], "Be thorough.", [])
CALLS = (
    *[()] * 4,
    *[("plain",)] * 3,
    *[(name,) for name in (*TOOLS, *CHILDREN, "mcp__remote__echo", "unknown", "final_answer")],
    ("plain", "failing", "plain"),
    ("guarded", "plain", "guarded"),
    ("outside", "guarded"),
    ("plain", "interrupted", "guarded"),
    ("plain", "crashing", "plain"),
    ("guarded", "crashing"),
    ("guarded", "final_answer"),
    ("child", "child", "child"),
    ("guarded", "child", "plain"),
    ("steering", "guarded", "child"),
    ("retooling", "guarded"),
)
MCP_SERVER = {
    "command": sys.executable,
    "args": [str(ROOT / "tests" / "toolsets" / "plain_server.py")],
    "env": {"TOOLS": '[{"name": "echo"}]'},
}
PRICES = {model: {"input": 1, "output": 5} for model in ("lax", "strict", "claude-opus-5-6")}
PLACES = ("message_start", "content_block_stop", "message_delta", "message_stop")
STORED_SETTINGS = (
    *({"streaming": each} for each in (False, True)),
    *({"enable_prompt_caching": each} for each in (False, True)),
    *({"prompt_cache_ttl": each} for each in ("1h", "5m")),
    *({"anthropic_reasoning_effort": each} for each in ("low", None)),
    *({"speed": each} for each in ("fast", None)),
    *({"telemetry": each, "telemetry_content": each} for each in (True, None)),
    *({"anthropic_citations": each} for each in (True, None)),
    *({"anthropic_context_editing": each} for each in ("both", None)),
    *({"service_tier": each} for each in ("standard_only", None)),
    *({"max_rounds": each} for each in (1, None)),
    *({"max_cost": each} for each in (1e-9, None)),
    *({"context_window": each} for each in (2000, None)),
)

faults = st.sampled_from((*[None] * 20, *STREAM_FAULTS, *ERRORS, "stall"))
moves = st.lists(
    st.builds(
        Move,
        st.sampled_from((*["answer"] * 5, *KINDS)),
        st.sampled_from((True, True, False)),
        st.sampled_from(CALLS),
        faults,
        st.sampled_from(PLACES),
        st.sampled_from((*[False] * 7, True)),
    ),
    min_size=1,
    max_size=4,
)
grudges = st.builds(
    Grudge,
    st.sampled_from(DISLIKES),
    st.sampled_from(WORDINGS),
    st.sampled_from((None, 0, 1, -1, 2, -2, 100)),
)
ways = st.sampled_from(("send", "stream", "asend", "follow", "follow from afar"))
outages = st.tuples(st.integers(0, 8), st.booleans())
limits = st.sampled_from(({"max_rounds": 2}, {"max_rounds": 4}, {"max_cost": 2e-4}))
# Each of these calls ends a request's turn in its own way: a pause, a cancel or a crash.
breaks = st.lists(
    st.sampled_from(("plain", "guarded", "outside", "interrupted", "crashing")),
    min_size=8,
    max_size=8,
)


class Machine(RuleBasedStateMachine):
    def __init__(self, world, store, runner, tally, remote_tools=()):
        super().__init__()
        self.remote_tools = remote_tools
        self.world, self.store, self.runner = world, store, runner
        self.tally = tally
        self.ledger = Ledger(world, self.tally)
        self.target, self.survivor, self.outage = TARGETS[0], None, None
        self.searches = self.has_image = self.has_output = False
        self.child = Agent(tools=TOOLS.values(), **world.servers["children"].config)
        self.tools = TOOLS | {name: self.child.as_tool(name, "Hand it on.") for name in CHILDREN}
        self.offered, self.steered = [], []
        tools = [*self.tools.values(), *remote_tools]
        self.parts = {"system": None, "tools": tools, "approve": None}
        self.onlooker = self._new_agent()
        self.agent = self.first_agent = self._new_agent()
        self.session = self.agent.session(f"s{next(world.clock)}")

    def teardown(self):
        for agent in (self.first_agent, self.child, self.onlooker):
            agent.close()

    def steer(self):
        words = f"Steering <{next(self.world.clock)}>"
        with suppress(StoreError):
            if self.session.steer(words):
                self.steered.append(words)

    def cancel(self):
        self.world.faults.append((next(self.world.clock), "cancel"))
        self.agent.cancel(self.request_id)

    @invariant()
    def spend_never_falls(self):
        self.ledger.check_spend(self.agent, self.session)

    # Turns

    @initialize(to=st.sampled_from(TARGETS), moves=moves)
    def first_prompt(self, to, moves):
        self.target = to
        self.session.configure(**self.world.settings(to))
        self._turn("prompt", "Hello.", moves, "send")

    @rule(to=st.sampled_from(TARGETS), moves=moves, way=ways)
    def switch_and_prompt(self, to, moves, way):
        self.target = to
        self.session.configure(**self.world.settings(to))
        self._turn("switch and prompt", "And you?", moves, way)

    @rule(moves=moves, way=ways)
    def prompt(self, moves, way):
        self._turn("prompt", "Go on.", moves, way)

    @rule(moves=moves, way=ways)
    def prompt_while_the_tools_change(self, moves, way):
        self.change_tools(TOOL_SETS[0], by_toolset=True)
        self.prompt([Move(calls=("retooling", "child")), *moves], way)

    @rule(moves=moves, way=ways)
    def prompt_for_output(self, moves, way):
        self.has_output = True
        with self._output_tool():
            self._turn("output", "A number.", moves, way, output=Answer)

    @precondition(lambda self: self.target.signer in ("claude", "openai"))
    @rule(moves=moves, way=ways)
    def prompt_with_an_image(self, moves, way):
        self.has_image = True
        self._turn("attachment", "Look.", moves, way, attachments=[PIXEL])

    @rule(moves=moves, way=ways, answers=st.sampled_from((True, True, False, None)))
    def decide_and_resume(self, moves, way, answers):
        results = self._decide(answers)
        with self._output_tool() if self.has_output else nullcontext():
            self._turn("resume", None, moves, way, results=results)

    @rule(moves=moves, way=ways, outage=outages, on_resume=st.booleans(), restarts=st.booleans())
    def fail_a_commit(self, moves, way, outage, on_resume, restarts):
        self.outage = outage
        if on_resume:
            self.decide_and_resume(moves, way, answers=True)
        else:
            self.prompt(moves, way)
        if restarts:
            self.restart()
        self.decide_and_resume([], way, answers=True)

    @rule(limit=limits, calls=breaks, way=ways, restarts=st.booleans(), outage=st.none() | outages)
    def work_up_to_a_limit(self, limit, calls, way, restarts, outage):
        """The model never stops calling, and the turn is taken up until it stops by itself."""
        self.change_tools(TOOL_SETS[0])
        self.change_approver("pause")
        moves, began = [Move(calls=(name,)) for name in calls], next(self.world.clock)
        options = {"max_rounds": 100, "max_cost": 1e6} | limit
        reply = self._turn("limit", "Work.", moves, way, **options)
        self.outage = outage
        while self.world.moves and (reply is None or self.session.pending):
            if restarts:
                self.restart()
            results = self._decide(answers=True)
            reply = self._turn("resume", None, list(self.world.moves), way, results=results)
            self.tally["limits taken up"] += 1
        self.outage = None
        self.ledger.check_limit(began, **options)

    @rule(fault=faults)
    def compact(self, fault):
        self._begin("compact", [Move(fault=fault)])
        try:
            self._keyed().session(self.session.id).compact(request_id=self.request_id)
        except (ProviderError, ProviderRequestCancelled):
            assert self.world.faults
        self.ledger.check(self.session)

    @rule(kind=st.sampled_from(KINDS), fault=st.sampled_from((None, "400", "too_long")))
    def map_beside_the_session(self, kind, fault):
        self._begin("map", [Move(kind, fault=fault)])
        job, inputs = f"job{next(self.world.clock)}", {"a": "One", "b": "Two"}

        runs = [list(self._keyed().map(inputs, concurrency=1, job=job)) for _ in range(2)]

        assert [sorted(key for key, _ in run) for run in runs] == [["a", "b"]] * 2
        assert len(self.world.sent) <= 2 + bool(fault) and not self.world.refusals

    @rule(grudge=grudges)
    def prompt_an_endpoint_that_refuses_the_history(self, grudge):
        """On a fork, so that what it gives up excuses nothing in the session itself."""
        self._begin("grudge", [])
        self.world.grudge = grudge
        fork, refused = self._keyed().session(self.session.id).fork(), []

        for _ in range(2):
            fork.send("Still there?", context=self, max_cost=1e6)
            refused.append(len(self.world.faults))

        self.tally["fault: scrambled"] += refused[0]
        assert refused[0] <= 10 + len(fork.messages) and not self.world.refusals
        asked = self.world.servers[self.target.profile].requests
        notes = [each.data.count(b"[Left out") for each in asked if b"Still there?" in each.data]
        assert max(notes[-1:], default=0) <= max(notes[:1], default=0)
        # Each reply thinks anew. Nothing else that was refused may come back.
        assert grudge.dislike == "thinking" or refused[1] == refused[0]

    # Changes

    @rule(to=st.sampled_from(TARGETS))
    def switch(self, to):
        self.tally["step: switch"] += 1
        self.target = to
        self.session.configure(**self.world.settings(to))

    @rule(system=st.sampled_from(SYSTEMS))
    def change_system(self, system):
        self.ledger.note("setup")
        self._derive("system", system=system)

    @rule(names=st.sampled_from(TOOL_SETS), by_toolset=st.booleans())
    def change_tools(self, names, by_toolset=False):
        self.ledger.note("setup")
        remote = self.remote_tools if "plain" in names else []
        tools = [*(self.tools[name] for name in names), *remote]
        self.offered = tools if by_toolset else []
        self._derive("tools", tools=[Toolset(lambda _: self.offered)] if by_toolset else tools)

    @rule(policy=st.sampled_from(("pause", "allow", "deny")))
    def change_approver(self, policy):
        callbacks = {"pause": None, "allow": self._approve, "deny": lambda _: "No"}
        self._derive("approver", approve=callbacks[policy])

    @rule(overrides=st.sampled_from(STORED_SETTINGS))
    def configure(self, overrides):
        self.tally["step: configure"] += 1
        self.session.configure(**overrides)

    @rule()
    def toggle_web_search(self):
        self.tally["step: server tools"] += 1
        self.ledger.note("server tools")
        self.searches = not self.searches

    @precondition(lambda self: self.has_image)
    @rule()
    def remove_an_image(self):
        self.has_image = False
        self.tally["step: remove media"] += 1
        for asset in self.session.assets.list():
            if not asset["removed"]:
                self.ledger.note("media")
                self.session.assets.remove(asset["id"])

    @rule()
    def restart(self):
        self.tally["step: restart"] += 1
        before = self.session.native_messages
        self.first_agent.close()
        self.agent = self.first_agent = self._new_agent()
        self.session = self.agent.session(self.session.id, create=False)
        assert self.session.native_messages == before

    @rule(at=st.sampled_from((None, None, -1, 1)), in_place=st.booleans())
    def fork_or_rewind(self, at, in_place):
        self.tally["step: fork or rewind"] += 1
        before = self.session.native_messages
        if not before:
            return
        if in_place and at is not None:
            self.session.rewind(at)
        else:
            self.session = self.session.fork(at)
        after = self.session.native_messages
        assert after == (before if at is None else before[: len(after)])
        self.ledger.stored, self.ledger.asked_at = after, 0

    @rule()
    def delete_and_go_on_in_a_fork(self):
        self.tally["step: delete"] += 1
        deleted, self.session = self.session, self.session.fork()
        self.agent.sessions.delete(deleted.id)
        self.ledger.asked_at = 0

    def _new_agent(self):
        claude = self.world.settings(TARGETS[0]) | {"prices": PRICES}
        return Agent(store=self.store, api_key="sk-not-a-real-key", **claude, **self.parts)

    def _keyed(self):
        return self.agent.derive(**self.world.settings(self.target), api_key="sk-not-a-real-key")

    def _derive(self, step, **changes):
        self.tally[f"step: {step}"] += 1
        self.parts |= changes
        self.agent = self.agent.derive(**changes)
        self.session = self.agent.session(self.session.id, create=False)

    @contextmanager
    def _output_tool(self):
        """Where the endpoint enforces no schema, a tool is added for the length of the turn."""
        self.ledger.note("setup")
        yield
        self.ledger.note("setup")

    def _approve(self, call):
        self.ledger.approved.add(call.input.get("n"))
        return True

    def _decide(self, answers):
        results = {}
        for call in self.session.pending if answers is not None else ():
            if call.waits_for == "result" and answers:
                results[call.call_id] = "From outside"
            else:
                self.session.decide(call.call_id, answers and self._approve(call))
        return results

    def _begin(self, step, moves):
        self.tally[f"step: {step}"] += 1
        self.request_id = f"r{next(self.world.clock)}"
        self.world.begin(moves, self.cancel, self.steer)
        self.steered = []

    def _turn(self, step, prompt, moves, way, **options):
        self._begin(step, moves)
        # Only an error that says how long to wait is retried, since a back-off would be slow.
        max_retries = int(all(move.fault not in STREAM_FAULTS for move in moves))
        options |= {"request_id": self.request_id, "context": self, "max_retries": max_retries}
        # Said at each turn, since a resume would otherwise keep the setting of its prompt.
        searches = self.searches and self.target.signer == "claude"
        tags = {"server_tools": searches, "server_tools.web_search": searches}
        for tool in ("web_fetch", "code_execution"):
            options[tool] = tags[f"server_tools.{tool}"] = searches
        options |= {"web_search": searches, "capabilities": tags, "api_key": "sk-not-a-real-key"}
        if prompt:
            self.ledger.asked_at = next(self.world.clock)
        if way.startswith("follow") and (self.outage or not prompt):
            way = "stream"  # A claim that could not be released would hold a follower for a lease.
        commits = failing_commit(*self.outage) if self.outage else nullcontext([])
        reply = self.outage = None
        try:
            with commits as failed, suppress(OutputError):
                reply = self._ask_with_what_it_needs(prompt, way, options)
        except StoreError:
            assert failed
        except (ProviderError, ProviderRequestCancelled):
            assert self.world.faults and not self.world.refusals, self.world.refusals
        except ConfigError as error:
            assert prompt is None and re.search(
                "no turn to resume|take images|never stored", str(error)
            )
        if (status := self.session.status) == "running":
            assert failed  # The claim could not be released, and stands until it lapses.
        else:
            is_cut_short = bool(failed) or status not in ("idle", "waiting")
            self.ledger.check_steering(self.session, self.steered, is_cut_short)
        self.session, self.survivor = self.survivor or self.session, None
        if failed:
            self.tally[f"fault: commit {failed[0]}"] += 1
        self.ledger.check(self.session)
        if reply and not prompt:
            self.ledger.check_resumed(reply)
        return reply

    def _ask_with_what_it_needs(self, prompt, way, options):
        try:
            return self._ask(prompt, way, options)
        except ConfigError as error:
            if "sent with output=" not in str(error):
                raise
            return self._ask(prompt, way, options | {"output": Answer})

    def _ask(self, prompt, way, options):
        session = self.session
        if way == "send":
            return session.send(prompt, **options) if prompt else session.resume(**options)
        if way == "asend":
            turn = session.asend(prompt, **options) if prompt else session.aresume(**options)
            return self.runner.run(turn)
        stream, followed = session.stream(prompt, **options), []
        if way == "follow from afar":
            session.follow(self.request_id).close()  # It returns once the turn has begun.
            session = self.onlooker.session(session.id)
        with suppress(TurnkeepError):
            followed = [] if way == "stream" else [*session.follow(self.request_id)]
        read = [*stream]
        if way != "stream":
            self.ledger.check_follower(followed, read)
        return read[-1].reply


def explore(store, sessions, first_seed=0, shrink=False):
    """Run that many sessions of up to 40 steps. Returns a count of all that happened."""
    tally = Counter()
    options = settings(
        max_examples=sessions,
        stateful_step_count=40,
        phases=[Phase.generate, *([Phase.shrink] if shrink else [])],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    servers = {"remote": MCP_SERVER | {"cwd": str(Path(store).parent)}}
    with World() as world, asyncio.Runner() as runner, McpTools(servers) as mcp:
        assert [tool.name for tool in mcp.tools] == ["mcp__remote__echo"]
        machine = seed(first_seed)(partial(Machine, world, store, runner, tally, mcp.tools))
        run_state_machine_as_test(machine, settings=options)
    return tally
