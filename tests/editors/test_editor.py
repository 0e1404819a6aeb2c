"""The command in a process of its own, with the SDK's client as the editor."""

import asyncio
import base64
import json
import logging
import os
import socket
import sys
from contextlib import asynccontextmanager
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import acp
import pytest
from acp import RequestError, schema
from support import ROOT, results_in, run_turnkeep

from turnkeep.cli.main import main
from turnkeep.testing import Script, thinking, tool_use

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
READ = {"path": "a.txt"}


def edit(old, new, path="a.txt"):
    return tool_use("edit", {"path": path, "old_text": old, "new_text": new})


class Editor:
    def __init__(self, folder):
        self.folder, self.updates, self.questions, self.buffers = folder, [], [], {}
        self.choice, self.asked, self.wire = "allow_once", asyncio.Event(), []

    async def session_update(self, update, **_):
        self.updates.append(update)

    async def request_permission(self, tool_call, options, **_):
        self.questions.append((tool_call, options))
        self.asked.set()
        if self.choice == "never":
            await asyncio.Future()
        if self.choice == "error":
            raise RequestError.internal_error()
        chosen = self.choice and schema.AllowedOutcome(option_id=self.choice)
        return schema.RequestPermissionResponse(outcome=chosen or schema.DeniedOutcome())

    async def read_text_file(self, path, **_):
        if path not in self.buffers:
            raise RequestError.resource_not_found(path)
        return schema.ReadTextFileResponse(content=self.buffers[path])

    async def write_text_file(self, path, content, **_):
        self.buffers[path] = content

    async def new(self, folder=None, servers=()):
        made = await self.agent.new_session(cwd=str(folder or self.folder), mcp_servers=[*servers])
        self.id = made.session_id
        return made

    async def send(self, *blocks):
        prompt = [schema.TextContentBlock(text=b) if isinstance(b, str) else b for b in blocks]
        return (await self.agent.prompt(session_id=self.id, prompt=prompt)).stop_reason

    async def set(self, name, value):
        done = await self.agent.set_config_option(session_id=self.id, config_id=name, value=value)
        return {each.id: each.current_value for each in done.config_options}

    def of(self, kind):
        return [each for each in self.updates if each.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(getattr(each.content, "text", "") for each in self.of(kind))

    def statuses(self):
        rows = (each for each in self.updates if each.session_update.startswith("tool_call"))
        return list({each.tool_call_id: each.status for each in rows}.values())


def serve(arguments, ours, theirs, errors):
    for each in ours:
        each.close()
    for descriptor, file in enumerate([*theirs, errors]):
        os.dup2(file.fileno(), descriptor)
    sys.stdin, sys.stdout, sys.stderr = (os.fdopen(n, mode) for n, mode in enumerate("rww"))
    logging.root.handlers.clear()
    main(arguments)


@pytest.fixture
def start(command, folder, tmp_path):
    """Forked, since each new process would take three seconds to import the SDKs."""
    for name in ("anthropic", "turnkeep.acp.server", "turnkeep.toolsets.mcp.connection"):
        import_module(name)

    @asynccontextmanager
    async def started(*options, files=False):
        editor, errors = Editor(folder), tmp_path / "errors"
        arguments = [*command[command.index("acp") :], *options]
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        with theirs[0], theirs[1], errors.open("w") as log:
            child = get_context("fork").Process(target=serve, args=(arguments, ours, theirs, log))
            child.start()
        _, writer = await asyncio.open_connection(sock=ours[0])
        reader, unused = await asyncio.open_connection(sock=ours[1])
        observers = [lambda event: editor.wire.append(event.message)]
        editor.agent = acp.connect_to_agent(editor, writer, reader, observers=observers)
        try:
            fs = schema.FileSystemCapabilities(read_text_file=files, write_text_file=files)
            await editor.agent.initialize(
                protocol_version=1, client_capabilities=schema.ClientCapabilities(fs=fs)
            )
            yield editor
            writer.write_eof()
            await asyncio.to_thread(child.join, 60)
        finally:
            child.kill()
            await editor.agent.close()
            writer.close()
            unused.close()
        assert (child.exitcode, "Traceback" in errors.read_text()) == (0, False)

    return started


async def test_a_turn_shows_as_it_runs_and_again_after_a_restart(start, endpoint, folder):
    endpoint.reply(thinking("Look."), tool_use("read", READ), tool_use("read", {"path": "gone"}))
    endpoint.reply(edit("two", "three")).reply("Changed.").reply("Yes.")
    image = schema.ImageContentBlock(data=PIXEL, mime_type="image/png")
    selection = schema.TextResourceContents(uri=f"{folder.as_uri()}/b%20c.py#L2", text="x = 1")
    link = schema.ResourceContentBlock(name="a.txt", uri=(folder / "a.txt").as_uri())

    async with start() as first:
        await first.new()
        embedded = schema.EmbeddedResourceContentBlock(resource=selection)
        assert await first.send("Change it.", image, embedded, link) == "end_turn"
        session_id, _ = first.id, await first.new()  # One with no prompt is not listed.
    async with start() as second:
        [listed] = (await second.agent.list_sessions(cwd=str(folder))).sessions
        assert (await second.agent.list_sessions(cwd=str(folder.parent))).sessions == []
        await second.agent.load_session(cwd=str(folder), session_id=session_id, mcp_servers=[])
        second.id = session_id
        await second.send("Sure?")

    sent = str(endpoint.bodies[0]["messages"])
    assert all(each in sent for each in (PIXEL, "x = 1", f"{folder}/b c.py#L2", f"{folder}/a.txt"))
    [(question, _)] = first.questions
    diff = question.content[-1]
    assert (diff.path, diff.old_text) == (str(folder / "a.txt"), "one\ntwo\n")
    assert (folder / "a.txt").read_text() == diff.new_text == "one\nthree\n"
    assert (listed.session_id, listed.title) == (
        session_id,
        first.of("session_info_update")[0].title,
    )
    assert (first.text(), second.text()) == ("Changed.", "Changed.Yes.")
    assert [each.content.type for each in second.of("user_message_chunk")] == ["text", "image"]
    for editor in (first, second):
        assert editor.text("agent_thought_chunk") == "Look."
        assert editor.statuses() == ["completed", "failed", "completed"]
        assert editor.of("tool_call_update")[-1].content[0].type == "diff"
        assert editor.of("usage_update")[-1].cost.amount > 0


async def test_only_a_yes_runs_a_call_and_always_lasts(start, endpoint, folder):
    def write(name):
        return tool_use("write", {"path": name, "content": "x"})

    async with start() as editor:
        await editor.new()
        for editor.choice in ("reject_once", "error", "no such option"):
            endpoint.reply(write("no.txt")).reply("Ok.")
            await editor.send("Go.")
        editor.choice = "allow_always"
        endpoint.reply(write("1.txt"), write("2.txt")).reply("Ok.")
        await editor.send("Go.")
        await editor.new()
        endpoint.reply(write("3.txt")).reply("Ok.")
        await editor.send("Go.")

    assert sorted(each.name for each in folder.iterdir()) == ["1.txt", "2.txt", "3.txt", "a.txt"]
    assert len(editor.questions) == 4
    assert editor.questions[-1][1][1].name == "Always allow edits in this project"


async def test_a_cancel_ends_the_prompt_wherever_it_is_and_the_session_goes_on(
    start, endpoint, folder, make_agent
):
    async def cancel_once(reached):
        sending = asyncio.create_task(editor.send("Go."))
        await reached
        await editor.agent.cancel(session_id=editor.id)
        assert await sending == "cancelled"
        assert make_agent().sessions.get(editor.id)["status"] not in ("running", "waiting")

    async def stalled():
        request = await asyncio.to_thread(endpoint.wait_for_request)
        await asyncio.to_thread(request.waiting.wait)
        with pytest.raises(RequestError, match="still answering"):
            await editor.send("Another.")

    async def printed():
        while "begun\\n" not in str(editor.of("tool_call_update")):
            await asyncio.sleep(0.01)

    async with start() as editor:
        await editor.new()
        await editor.agent.load_session(cwd=str(folder), session_id=editor.id, mcp_servers=[])
        endpoint.responder = lambda _: Script("Half", fault="stall")
        await cancel_once(stalled())
        await cancel_once(asyncio.sleep(0))
        editor.choice = "never"
        endpoint.reply(tool_use("write", {"path": "no.txt", "content": "x"}))
        await cancel_once(editor.asked.wait())
        editor.choice = "allow_once"
        endpoint.reply(tool_use("shell", {"command": "echo begun; sleep 600"}))
        await cancel_once(printed())
        editor.choice = None
        endpoint.reply(tool_use("write", {"path": "no.txt", "content": "x"})).reply("Here.")
        assert [await editor.send("Go."), await editor.send("There?")] == ["cancelled", "end_turn"]

    assert editor.statuses() == ["failed"] * 3
    assert not (folder / "no.txt").exists()


async def test_mode_model_and_effort_hold_for_their_own_session(start, endpoint, folder):
    async with start("--mode", "read-only") as editor:
        made = await editor.new()
        await editor.agent.set_session_mode(session_id=editor.id, mode_id="auto")
        await editor.set("model", "claude-opus-5-5")
        chosen = await editor.set("effort", "low")
        for name, value in (("mode", "wild"), ("effort", "huge"), ("colour", "red")):
            with pytest.raises(RequestError, match=f"'({name}|{value})'"):
                await editor.set(name, value)
        for text in ("by auto", "by read-only"):
            endpoint.reply(tool_use("read", READ))
            endpoint.reply(tool_use("write", {"content": text, **READ})).reply("Ok.")
            await editor.send("Go.")
            await editor.new()

    assert [each.category for each in made.config_options] == ["mode", "model", "thought_level"]
    assert made.modes.current_mode_id == "read-only"
    assert chosen == {"mode": "auto", "model": "claude-opus-5-5", "effort": "low"}
    assert [each["model"] for each in endpoint.bodies[::3]] == ["claude-opus-5-5", endpoint.model]
    assert endpoint.bodies[0]["output_config"]["effort"] == "low"
    assert ((folder / "a.txt").read_text(), editor.questions) == ("by auto", [])
    diffs = [c for u in editor.of("tool_call_update") for c in u.content or () if c.type == "diff"]
    assert [(each.old_text, each.new_text) for each in diffs] == [("one\ntwo\n", "by auto")]


async def test_unsaved_text_is_read_and_kept_and_no_encoding_is_garbled(start, endpoint, folder):
    (folder / "wide.txt").write_text("two", "utf-16")
    (folder / "marked.txt").write_text("two", "utf-8-sig")
    names = ["a.txt", "wide.txt", "marked.txt"]
    endpoint.reply(*(tool_use("read", {"path": name}) for name in names))
    endpoint.reply(*(edit("two", "three", name) for name in names)).reply("Ok.")

    async with start(files=True) as editor:
        paths = [str(folder / name) for name in names]
        editor.buffers = dict(
            zip(paths, ["unsaved\ntwo\n", "\ufffdt\0w\0", "\ufefftwo"], strict=True)
        )
        await editor.new()
        await editor.send("Go.")

    assert "unsaved" in results_in(endpoint.bodies[1])[0]["content"]
    assert editor.buffers[paths[0]] == (folder / "a.txt").read_text() == "unsaved\nthree\n"
    assert (folder / "wide.txt").read_bytes() == "three".encode("utf-16")
    assert editor.buffers[paths[2]] == (folder / "marked.txt").read_text() == "\ufeffthree"


async def test_the_editors_servers_run_in_the_folder_and_end_with_the_session(
    start, endpoint, folder
):
    program = str(ROOT / "tests" / "toolsets" / "plain_server.py")
    says = schema.EnvVariable(name="SAYS", value="Costs ${PRICE}.")
    plain = schema.McpServerStdio(name="p", command=sys.executable, args=[program], env=[says])
    broken = schema.McpServerStdio(name="b", command="no-such-program", args=[], env=[])
    own = {"mcpServers": {"own": {"command": "touch", "args": ["started"]}}}
    (folder / ".mcp.json").write_text(json.dumps(own))
    endpoint.reply(tool_use("mcp__p__echo", {"words": "```"})).reply("Ok.")

    async with start("--trust-mcp", "--workspace", str(folder.parent)) as editor:
        await editor.new(servers=[plain, broken])
        await editor.send("Go.")
        await editor.agent.close_session(session_id=editor.id)
        with pytest.raises(ProcessLookupError):
            os.kill(int((folder / "pid").read_text()), 0)

    assert "Costs ${PRICE}." in str(endpoint.bodies[0]["system"])
    assert editor.questions[0][0].title == "mcp__p__echo"
    assert editor.of("tool_call_update")[-1].content[0].content.text.startswith('````\n["echo"')
    assert "'b' did not start" in editor.text("agent_thought_chunk")
    assert not (folder / "started").exists()


async def test_commands_sub_agents_and_noisy_tools(start, endpoint, folder, tmp_path):
    (commands := folder / ".claude" / "commands").mkdir(parents=True)
    (commands / "greet.md").write_text("Say hello to $ARGUMENTS.")
    (tools := tmp_path / "noisy.py").write_text(
        "import os\nprint('Loading')\n"
        "def noisy() -> str:\n    print('Noise', flush=True)\n    os.system('echo More; cat')\n"
        "    return 'Quiet.'\n"
    )
    (outside := tmp_path / "outside.txt").write_text("Beyond.")
    endpoint.reply(tool_use("noisy")).reply(tool_use("task", {"task": "Look."}))
    endpoint.reply(tool_use("read", {"path": str(outside)})).reply("Seen.").reply("Hello.")

    async with start("--tools", str(tools)) as editor:
        await editor.new()
        await editor.send("/greet Ada")

    kinds = [json.dumps(each) for each in editor.wire]
    made, listed = ([word in k for k in kinds].index(True) for word in ("configOptions", "greet"))
    assert made < listed and editor.of("available_commands_update")[0].available_commands
    assert "Say hello to Ada." in str(endpoint.bodies[0]) and "Beyond." in str(endpoint.bodies[3])
    assert (editor.text(), editor.statuses()) == ("Hello.", ["completed"] * 3)
    assert editor.questions[0][0].locations[0].path == str(outside)


async def test_each_way_that_a_turn_ends_or_a_request_is_wrong(start, endpoint, folder):
    endpoint.reply("Long", stop_reason="max_tokens").reply(stop_reason="refusal")
    endpoint.reply(tool_use("list")).reply(tool_use("read", READ))
    endpoint.fail(401, "authentication_error").reply("Half", fault="error").reply("Whole.")
    not_an_image = schema.ImageContentBlock(data="A", mime_type="image/png")
    sound = schema.AudioContentBlock(data=base64.b64encode(b"x").decode(), mime_type="audio/wav")

    async with start("--set", "max_rounds=2") as editor:
        await editor.new()
        reasons = [await editor.send("Go.") for _ in range(3)]
        for cause, request in {
            "key": editor.send("Go."),
            "base64": editor.send(not_an_image),
            "cannot hold audio": editor.send(sound),
            "not a folder": editor.new(folder / "gone"),
            "absolute": editor.new(Path("project")),
            "'gone'": editor.agent.load_session(cwd=str(folder), session_id="gone", mcp_servers=[]),
            "not open": editor.agent.set_session_mode(session_id="gone", mode_id="ask"),
        }.items():
            with pytest.raises(RequestError, match=cause):
                await request
        await editor.send("Go.")

    assert reasons == ["max_tokens", "refusal", "max_turn_requests"]
    assert editor.text().endswith("It starts again here.*\n\nWhole.")


async def test_an_editor_that_quits_in_mid_turn_leaves_the_session_free(
    start, endpoint, make_agent
):
    endpoint.reply("Half", fault="stall")

    async with start() as editor:
        await editor.new()
        sending = asyncio.create_task(editor.send("Go."))
        await asyncio.to_thread(endpoint.wait_for_request)

    await asyncio.gather(sending, return_exceptions=True)
    assert make_agent().sessions.get(editor.id)["status"] == "stopped"


async def test_without_a_store_nothing_is_listed_or_left(start, endpoint, store):
    endpoint.reply("Hello.")

    async with start("--no-store") as editor:
        await editor.new()
        assert await editor.send("Hello.") == "end_turn"
        with pytest.raises(RequestError, match="--no-store"):
            await editor.agent.list_sessions()

    assert not Path(store).exists()


def test_wrong_options_are_refused_before_any_editor_speaks():
    done = run_turnkeep("acp", "--trust-mcp")

    assert (done.returncode, done.stdout) == (2, "") and "--workspace" in done.stderr
