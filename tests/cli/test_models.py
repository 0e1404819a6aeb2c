import json

from turnkeep.testing import Raw

ON = {"supported": True}


def test_table_shows_what_discovery_says_and_guesses_nothing(cli, endpoint):
    capabilities = {"image_input": ON, "effort": ON | {"max": ON, "low": ON}}
    endpoint.models = [
        {"id": "next", "display_name": "Next", "max_tokens": 9000, "capabilities": capabilities},
        {"id": "claude-sonnet-5-6"},
        {"id": "evil\x1b[2J\nrow"},
    ]

    result = cli("models", "--base-url", endpoint.url)

    assert [line.split() for line in result.stdout.splitlines()[1:3]] == [
        ["next", "Next", "-", "9,000", "-", "low,max", "images"],
        ["claude-sonnet-5-6", *"------"],
    ]
    assert "\x1b" not in result.stdout
    assert len(result.stdout.splitlines()) <= 4


def test_json_is_the_descriptors(cli, endpoint):
    result = cli("models", "--base-url", endpoint.url, "--profile", "anthropic", "--json")

    [model] = json.loads(result.stdout)
    assert (model["id"], model["max_tokens"]) == (endpoint.model, 128_000)
    assert model["anthropic_reasoning_controls"]["modes"] == ["adaptive"]


def test_failed_discovery_is_an_empty_list_and_a_failed_command(cli, endpoint):
    endpoint.routes["/v1/models"] = lambda _: Raw("Not found", 404)

    result = cli("models", "--base-url", endpoint.url, "--json")

    assert (result.exit_code, json.loads(result.stdout)) == (1, [])
    assert "--model" in result.stderr


def test_no_key_is_said_and_is_not_an_empty_list(cli, endpoint):
    result = cli("models", "--base-url", endpoint.url, "--set", "api_key_env=TURNKEEP_UNSET")

    assert (result.exit_code, endpoint.other_requests) == (2, [])
    assert "TURNKEEP_UNSET" in result.stderr
