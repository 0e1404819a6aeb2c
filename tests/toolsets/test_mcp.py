import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import assert_append_only, results_in

from turnkeep import Agent, ConfigError, ProviderRequestCancelled, Tool
from turnkeep.testing import Raw, tool_use
from turnkeep.toolsets import McpTools, Workspace, run_shell

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": sys.executable, "args": [SERVER], "env": {"GIVEN": "by the file"}}


@pytest.fixture(scope="module")
def over_stdio():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANTHROPIC_API_KEY", "hidden-from-servers")
        with McpTools({"s": STDIO}) as mcp:
            yield mcp


@pytest.fixture(scope="module")
def over_http():
    with subprocess.Popen([sys.executable, SERVER, "http"], stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().decode().strip()
            with McpTools({"s": {"url": url, "headers": {"X-Team": "blue"}}}) as mcp:
                yield mcp
        finally:
            process.kill()


@pytest.fixture(params=["over_stdio", "over_http"])
def mcp(request):
    return request.getfixturevalue(request.param)


def test_results_and_errors_reach_the_model(caller, mcp):
    call = caller(mcp.tools)

    assert call("mcp__s__add", a=2, b=3) == "5"
    assert re.fullmatch(r"error: .*No such row\.", call("mcp__s__fail"))
    assert call("mcp__s__add", a="two").startswith("error: ")
    assert call("mcp__s__picture")[0]["source"]["media_type"] == "image/png"


async def test_the_async_api_uses_the_same_tools(make_agent, endpoint, plain):
    endpoint.reply(*(tool_use("mcp__p__echo", {"n": n}) for n in range(5))).reply("Done.")

    async with (
        McpTools({"p": plain()}, approval=False) as mcp,
        make_agent(tools=mcp.tools) as agent,
    ):
        await agent.session().asend("Go.")

    results = [json.loads(each["content"]) for each in results_in(endpoint.bodies[-1])]
    assert results == [["echo", {"n": n}] for n in range(5)]


def test_a_call_waits_for_approval_by_default(make_session, endpoint, over_stdio):
    endpoint.reply(tool_use("mcp__s__add", {"a": 1, "b": 1}))

    assert make_session(tools=over_stdio.tools).send("Go.").stop_reason == "approval"


def test_read_only_runs_only_what_the_server_marks_so(caller, over_stdio, monkeypatch):
    monkeypatch.setattr(over_stdio, "read_only", True)
    call = caller(over_stdio.tools)

    assert call("mcp__s__add", a=1, b=1) == "2"
    assert "Read-only" in call("mcp__s__fail")


def test_a_cancel_reaches_the_server(make_session, caller, endpoint, mcp, folder, eventually):
    session = make_session(tools=mcp.tools, approve=lambda _: True)
    endpoint.reply(tool_use("mcp__s__wait", {"folder": str(folder)}))

    with pytest.raises(ProviderRequestCancelled), session.stream("Go.") as stream:
        eventually((folder / "began").exists)
        stream.cancel()
        list(stream)

    eventually((folder / "cancelled").exists)
    assert caller(mcp.tools)("mcp__s__add", a=1, b=1) == "2"


def test_a_tool_that_a_call_adds_is_there_in_the_next_round(make_session, endpoint, mcp):
    endpoint.reply(tool_use("mcp__s__unlock", {"name": "new"}))
    endpoint.reply(tool_use("mcp__s__new")).reply("Done.")

    make_session(tools=[mcp], approve=lambda _: True).send("Go.")

    assert ["mcp__s__new" in str(body) for body in endpoint.bodies[:2]] == [False, True]
    assert results_in(endpoint.bodies[-1])[-1]["content"] == "Unlocked."
    assert_append_only(endpoint.bodies)


def test_a_change_that_no_call_made_is_noticed(
    caller, endpoint, make_agent, mcp, folder, eventually
):
    caller([mcp])("mcp__s__unlock", name="late", later=str(folder / "now"))
    (folder / "now").touch()
    agent = make_agent(tools=[mcp])

    def is_offered():
        endpoint.reply("Hello.")
        agent.session().send("Hello.")
        return "mcp__s__late" in str(endpoint.bodies[-1])

    eventually(is_offered)


def test_an_older_server_can_take_a_tool_away_but_not_from_a_fixed_list(caller, endpoint, plain):
    with McpTools({"p": plain()}) as mcp:
        call, fixed = caller([mcp]), caller(mcp.tools)
        call("mcp__p__echo", tools=[{"name": "other"}])

        assert call("mcp__p__echo").startswith("error: ")
        assert call("mcp__p__other") == '["other", {}]'
        assert fixed("mcp__p__echo", session="fixed") == '["echo", {}]'


def test_tools_stay_when_a_server_fails_to_list_them_again(caller, plain):
    with McpTools({"p": plain()}) as mcp:
        call = caller([mcp])
        call("mcp__p__echo", tools=[])

        assert call("mcp__p__echo") == '["echo", {}]'
        assert "'p' did not list its tools" in mcp.warnings[0]


def test_instructions_reach_the_model_without_secrets(caller, endpoint, plain, over_stdio):
    entry = plain()
    entry["env"] |= {"API_TOKEN": "token-of-the-server", "SAYS": "Use token-of-the-server."}

    with McpTools({"p": entry}) as mcp:
        caller([mcp, over_stdio], system="Be brief.")("mcp__p__echo")

    system = str(endpoint.bodies[0]["system"])
    assert re.search(r"Be brief.*'p'.*Use \[redacted\].*Add before you subtract", system)
    assert_append_only(endpoint.bodies)


def test_progress_arrives_while_the_call_runs(make_session, endpoint, mcp, folder):
    endpoint.reply(tool_use("mcp__s__count", {"folder": str(folder)}, id="call")).reply("Done.")
    steps = []

    for event in make_session(tools=[mcp], approve=lambda _: True).stream("Go."):
        if event.type == "progress":
            steps.append((event.call_id, event.data))
            (folder / "seen").touch()

    assert steps == [("call", {"progress": 1, "total": 2, "message": "Half way"})]
    assert "Half way" not in str(endpoint.bodies)


def test_a_workspaces_rules_cover_tools_that_come_later(make_agent, endpoint, plain, folder):
    later = [{"name": name} for name in ("allowed", "denied", "other")]
    endpoint.reply(tool_use("mcp__p__echo", {"tools": later}))
    endpoint.reply(*(tool_use(f"mcp__p__{each['name']}") for each in later))
    workspace = Workspace(folder, allow=["mcp__p__echo", "mcp__p__allowed"], deny=["*denied"])

    with McpTools({"p": plain()}) as mcp:
        (session := workspace.equip(make_agent(tools=[mcp])).session()).send("Go.")

    assert [call.name for call in session.pending] == ["mcp__p__other"]


def test_a_toolset_that_is_not_connected_says_so(make_session, plain):
    with pytest.raises(ConfigError, match="Connect first"):
        make_session(tools=[McpTools({"p": plain()})]).send("Go.")


def test_a_server_gets_what_its_entry_gives_and_no_key(caller, over_stdio, over_http):
    environment = caller(over_stdio.tools)("mcp__s__environment")

    assert "by the file" in environment and "ANTHROPIC" not in environment
    assert caller(over_http.tools)("mcp__s__header", name="x-team") == "blue"


def test_names_are_legal_unique_and_stable_and_route_back(caller, plain):
    originals = ["files.read", "files_read", "x" * 140, "x" * 139 + "y", "読む"]
    listed = [{"name": name, "description": name} for name in originals]

    with McpTools({"p": plain(tools=listed)}) as mcp:
        names = {tool.description: tool.name for tool in mcp.tools}
        call = caller(mcp.tools)
        assert [json.loads(call(names[each]))[0] for each in originals] == originals
    with McpTools({"p": plain(tools=listed[:1])}) as alone:
        assert alone.tools[0].name == names["files.read"]

    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names.values())


def test_two_servers_cannot_claim_one_name(plain):
    entries = {"a": plain(tools=[{"name": "b__c"}]), "a__b": plain(tools=[{"name": "c"}])}

    with McpTools(entries) as mcp:
        assert len(mcp.tools) == 2


def test_arguments_arrive_whatever_their_names(caller, plain):
    arguments = {"_id": 1, "self": None, "model_config": [], "func": {"a": None}, "context": 2}

    with McpTools({"p": plain()}) as mcp:
        assert json.loads(caller(mcp.tools)("mcp__p__echo", **arguments))[1] == arguments


def test_one_bad_schema_does_not_spoil_the_others(caller, endpoint, plain, caplog):
    def branch(kind, name):
        properties = {"kind": {"const": kind}, name: {"type": "string"}}
        return {"properties": properties, "required": ["kind", name]}

    schemas = {
        "either": {
            "oneOf": [branch(1, "a"), {"$ref": "#/$defs/b"}],
            "$defs": {"b": branch(2, "b")},
        },
        "invalid": {"properties": {"a": {"type": "text"}}},
        "endless": {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#/$defs/a"}}},
        "odd_key": {"properties": {"$filter": {}}},
        "sound": {"properties": {"a": {"default": None}}},
    }
    listed = [{"name": k, "inputSchema": {"type": "object", **v}} for k, v in schemas.items()]

    with McpTools({"p": plain(tools=listed)}) as mcp:
        assert '"either"' in caller(mcp.tools)("mcp__p__either", kind=2, b="x")

    either, sound = [tool["input_schema"] for tool in endpoint.bodies[0]["tools"]]
    assert either["properties"]["kind"] == {"anyOf": [{"const": 1}, {"const": 2}]}
    assert (list(either["properties"]), either["required"]) == (["a", "b", "kind"], ["kind"])
    assert sound["properties"] == {"a": {"default": None}}
    assert [each.split("'")[1] for each in mcp.warnings] == ["invalid", "endless", "odd_key"]
    assert all(warning in caplog.text for warning in mcp.warnings)


def test_the_same_tools_serialise_the_same_in_any_order(make_agent, endpoint, plain):
    for order in (list, reversed):
        keys = list(order("xy"))
        schema = {"type": "object", "properties": {key: {} for key in keys}, "required": keys}
        listed = [{"name": name, "inputSchema": schema} for name in order("mn")]
        with McpTools({name: plain(tools=listed) for name in order("ab")}) as mcp:
            endpoint.reply("Hello.")
            make_agent(tools=mcp.tools).session().send("Hello.")

    assert endpoint.requests[0].data == endpoint.requests[1].data


def test_a_server_that_died_between_turns_is_started_again(
    caller, endpoint, plain, folder, eventually
):
    with McpTools({"a": plain()}) as mcp:
        call = caller([mcp])
        call("mcp__a__echo")
        server = psutil.Process(int((folder / "pid").read_text()))
        server.kill()
        eventually(lambda: not server.is_running())

        assert call("mcp__a__echo") == '["echo", {}]'
    assert_append_only(endpoint.bodies)


def test_a_call_that_a_crash_cut_off_is_not_repeated(caller, plain, folder):
    with McpTools({"p": plain()}) as mcp:
        call = caller(mcp.tools)

        assert "outcome is unknown" in call("mcp__p__echo", crash=True)
        assert call("mcp__p__echo") == '["echo", {}]'
    assert (folder / "crashes").read_text() == "x"


def test_a_call_goes_on_after_an_http_server_forgot_the_session(caller, endpoint):
    sessions, ran = [], []

    def answer(request):
        message, known = request.body or {}, request.headers.get("mcp-session-id")
        if "id" not in message:
            return Raw("", 202 if request.method == "POST" else 405)
        if message["method"] == "initialize":
            sessions.append(known := os.urandom(4).hex())
            about = {"serverInfo": {"name": "h", "version": "1"}, "capabilities": {"tools": {}}}
            result = {"protocolVersion": "2025-06-18", **about}
        elif known not in sessions:
            return Raw("", 404)
        elif message["method"] == "tools/list":
            result = {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]}
        else:
            ran.append(known)
            result = {"content": [{"type": "text", "text": "ran"}]}
        body = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        return Raw(body, headers={"mcp-session-id": known})

    endpoint.routes["/mcp"] = answer
    with McpTools({"h": {"url": f"{endpoint.url}/mcp"}}) as mcp:
        sessions.clear()

        assert caller(mcp.tools)("mcp__h__t") == "ran"
    assert len(ran) == 1


def said(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [], "structuredContent": {"é": None}}, '{"é": null}'),
        ({"content": [said("2 found.")], "structuredContent": {"n": 2}}, '2 found.\n{"n": 2}'),
        ({"content": [said('{"n":2}')], "structuredContent": {"n": 2}}, '{"n":2}'),
        ({"content": [said("a"), said("b")], "structuredContent": {"result": ["a", "b"]}}, "a\nb"),
        ({"content": [{"type": "table", "rows": [1]}]}, '{"type": "table", "rows": [1]}'),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "blob": "YSxi"}}]}, "a,b"),
        ({"content": [], "isError": True}, "error: The tool failed, and gave no reason."),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "Hi"}}]}, "Hi"),
        ({"content": [{"type": "resource_link", "uri": "a:b", "name": "n"}]}, "[n](a:b)"),
        (
            {"content": [{"type": "audio", "data": "AA==", "mimeType": "audio/wav"}]},
            "[Left out: content of type audio/wav]",
        ),
    ],
)
def test_each_kind_of_content_is_passed_on_or_named(caller, plain, result, expected):
    with McpTools({"p": plain()}) as mcp:
        assert caller(mcp.tools)("mcp__p__echo", result=result) == expected


def test_a_broken_image_does_not_reach_the_endpoint(caller, plain):
    result = {"content": [{"type": "image", "data": "not base64", "mimeType": "image/png"}]}

    with McpTools({"p": plain()}) as mcp:
        assert "not base64" not in str(caller(mcp.tools)("mcp__p__echo", result=result))


async def test_a_servers_token_is_kept_from_the_shell_and_its_path_is_not(
    plain, folder, monkeypatch
):
    monkeypatch.setenv("MINE", "a-token-for-the-server")
    entry = plain() | {"env": {"PATH": "${PATH}", "API_TOKEN": "${MINE}"}}

    async with McpTools({"p": entry}):
        result = await run_shell('echo "$MINE$PATH"', folder)

    assert str(result) == os.environ["PATH"]


def test_real_servers_take_the_tools(live, plain, workspace):
    either = {"type": "object", "oneOf": [{"properties": {"city": {"type": "string"}}}, {}]}

    with McpTools({"p": plain(tools=[{"name": "a.b", "inputSchema": either}])}) as mcp:
        [tool] = mcp.tools
        # The scripted model knows one tool, by this name.
        weather = Tool(tool.fn, name="get_weather", input_schema=tool.input_schema)
        with Agent(**live, tools=[tool, weather, *workspace.tools]) as agent:
            messages = agent.session().send("Weather in Paris?").messages

    assert [m["content"] for m in messages if m["role"] == "tool"] == ['["a.b", {"city": "Paris"}]']


def test_closing_leaves_no_process(caller, over_stdio, assert_ended):
    pids = caller(over_stdio.tools)("mcp__s__processes").split()

    over_stdio.close()

    assert_ended(*pids)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_stubborn_server_ends_with_the_program(plain, folder, assert_ended, ending):
    connect = f"t.McpTools({ {'p': plain('stubborn')}!r}).connect()"
    program = f"import os, turnkeep.toolsets as t; {connect}; {ending}"

    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(folder)})

    assert_ended((folder / "pid").read_text())


def test_a_server_that_fails_to_start_says_why_and_takes_the_others_along(
    plain, folder, assert_ended
):
    script = "while [ ! -s pid ]; do sleep 0.01; done; echo Bad token $TOKEN >&2"
    broken = {"command": "sh", "args": ["-c", script], "env": {"TOKEN": "very-private"}}

    with pytest.raises(ConfigError, match=r"'b' did not start: it exited.*Bad token \[redacted\]"):
        McpTools({"a": plain(), "b": broken | {"cwd": folder}}).connect()

    assert_ended((folder / "pid").read_text())


def test_other_failures_to_start_name_their_cause(endpoint):
    endpoint.routes["/mcp"] = lambda _: Raw("", 401)
    failures = {
        "not found": {"command": "no-such-program"},
        "HTTP 401": {"url": f"{endpoint.url}/mcp"},
        "No such file": {"command": "sh", "cwd": "missing"},
    }
    for cause, entry in failures.items():
        with pytest.raises(ConfigError, match=cause):
            McpTools({"s": entry}).connect()
    with pytest.raises(ConfigError, match="no answer within"):
        McpTools(
            {"s": {"command": "sh", "args": ["-c", "while read _; do :; done"]}}, start_timeout=0.2
        ).connect()


def test_a_server_that_is_down_can_be_left_out(caller, plain):
    with McpTools({"a": plain(), "b": {"command": "no-such-program"}}, skip_failed=True) as mcp:
        assert caller(mcp.tools)("mcp__a__echo") == '["echo", {}]'
        assert mcp.failed == ["b"] and "'b' did not start" in mcp.warnings[0]


def test_an_odd_tool_is_mended_or_left_out_and_its_server_starts(caller, plain):
    odd = {
        "empty": {"inputSchema": {}},
        "none": {"inputSchema": None, "annotations": [], "outputSchema": {"type": "array"}},
        "nulls": {"inputSchema": {"type": "object", "properties": [], "required": None}},
        "untyped": {"inputSchema": {"oneOf": [{"properties": {"a": {"type": "string"}}}]}},
        "array": {"inputSchema": {"type": "array"}},
        "words": {"inputSchema": {"properties": {"a": "string"}}},
        "itself": {"inputSchema": {"$ref": "#"}},
        None: {},
    }

    with McpTools({"p": plain(tools=[{"name": k, **v} for k, v in odd.items()])}) as mcp:
        call, mended = caller(mcp.tools), [tool.name for tool in mcp.tools]
        assert [json.loads(call(name))[0] for name in mended] == [*odd][:4]
    assert [each.split("'")[1] for each in mcp.warnings] == ["array", "words", "itself", "None"]


def test_what_only_a_servers_entry_holds_is_redacted_from_results_and_errors(caller, plain):
    secrets = [
        "in-the-env-1",
        "in-a-url-2",
        "in-a-query-3",
        "a-flag-value-4",
        "Zm9vYmFyYmF6cXV4MTIzNDU2",
    ]
    entry = plain(
        "--api-key", secrets[3], f"https://a.example/s/{secrets[4]}/mcp?token={secrets[2]}"
    )
    entry["env"] |= {"GITHUB_PAT": secrets[0], "DSN": f"mysql://me:{secrets[1]}@db/shop"}
    entry["env"] |= {"AUTH_MODE": "single-user-mode", "TEAM_ID": "T0123456789abcdefghijklm"}
    words = " ".join([*secrets, "single-user-mode", "T0123456789abcdefghijklm"])
    expected = "[redacted] " * 5 + "single-user-mode T0123456789abcdefghijklm"

    with McpTools({"p": entry}) as mcp:
        call, content = caller(mcp.tools), [{"type": "text", "text": words}]
        assert call("mcp__p__echo", result={"content": content}) == expected
        assert expected in call("mcp__p__echo", result={"content": content, "isError": True})
        assert expected in call("mcp__p__echo", result={"structuredContent": {"a": words}})


def test_a_result_of_many_blocks_is_bounded(caller, plain):
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    content = [{"type": "text", "text": "x" * 50}] * 10_000 + [image] * 500

    with McpTools({"p": plain()}) as mcp:
        answer = str(caller(mcp.tools)("mcp__p__echo", result={"content": content}))

    assert len(answer) < 110_000
