import pytest

from turnkeep.testing import tool_use


@pytest.mark.usefixtures("sandbox")
def test_a_sub_agent_reads_but_changes_nothing_whatever_is_allowed(coder, endpoint, put, folder):
    put({"a": "needle"})
    parent = coder(mode="auto", allow=["*"])
    endpoint.reply(tool_use("task", {"task": "Look."}))
    endpoint.reply(
        tool_use("shell", {"command": "cat a; touch b"}),
        tool_use("shell", {"command": "touch c", "access": "full"}),
        tool_use("write", {"path": "d", "content": ""}),
    )
    endpoint.reply("It is in a.").reply("Done.")

    parent.session.send("Go.")

    assert {tool["name"] for tool in endpoint.bodies[1]["tools"]} == {
        "read",
        "list",
        "grep",
        "shell",
    }
    assert "needle" in str(endpoint.bodies[2]) and "needle" not in str(endpoint.bodies[3])
    assert "It is in a." in str(endpoint.bodies[3])
    assert [each.name for each in folder.iterdir()] == ["a"]


def test_a_sub_agent_has_its_parents_settings_and_rules(coder, endpoint, put):
    put({".env": "private", "hr": "private"})
    parent = coder(deny=["read(hr)"])
    parent.session.configure(max_tokens=1234)
    endpoint.reply(tool_use("task", {"task": "Look."}))
    endpoint.reply(tool_use("read", {"path": ".env"}), tool_use("read", {"path": "hr"}))
    endpoint.reply("I may not.").reply("Done.")

    parent.session.send("Go.")

    assert [each.title for each in parent.asked] == ["Read .env"]
    assert {body["max_tokens"] for body in endpoint.bodies} == {1234}
    assert "private" not in str(endpoint.bodies)
