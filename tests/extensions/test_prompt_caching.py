import json

import pytest
from support import get_weather

from turnkeep.testing import tool_use

HOUR = {"type": "ephemeral", "ttl": "1h"}


@pytest.mark.parametrize(
    ("config", "control"),
    [
        ({}, {"type": "ephemeral", "ttl": "5m"}),
        ({"prompt_cache_ttl": "1h"}, HOUR),
        ({"enable_prompt_caching": False}, None),
        ({"profile": "generic"}, None),
        (
            {
                "profile": "generic",
                "capabilities": {"prompt_caching": True},
                "prompt_cache_ttl": "1h",
            },
            HOUR,
        ),
        ({"request_options": {"cache_control": HOUR}}, HOUR),
        ({"request_options": {"cache_control": None}}, None),
    ],
)
def test_caching_is_on_where_the_profile_has_it_and_raw_options_win(
    endpoint, make_session, config, control
):
    endpoint.reply("Ok")

    make_session(**config).send("Hi")

    assert endpoint.bodies[0].get("cache_control") == control


def marked(body):
    return [
        (i, j)
        for i, message in enumerate(body["messages"])
        for j, block in enumerate(message["content"])
        if "cache_control" in block
    ]


def test_round_of_many_calls_keeps_a_breakpoint_at_the_cached_point(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(*[tool_use("get_weather", {"city": "Lima"}) for _ in range(18)]).reply(
        "Ok"
    ).reply("Ok")

    session.send("Hi")
    session.send("Again")

    assert [marked(body) for body in endpoint.bodies] == [[], [(0, 0)], []]
    assert "cache_control" not in json.dumps(session.native_messages)


def test_endpoint_without_the_automatic_form_gets_a_breakpoint(endpoint, make_session):
    endpoint.reply("Ok")

    make_session(capabilities={"explicit_cache_only": True}).send("Hi")

    assert (marked(endpoint.bodies[0]), "cache_control" in endpoint.bodies[0]) == ([(0, 0)], False)
