"""A model released after this version of turnkeep, known only from /v1/models."""

import secrets

import pytest

from turnkeep import ConfigError


def supported(*names, but=()):
    return {name: {"supported": name not in but} for name in names}


@pytest.fixture
def model(endpoint):
    model_id = f"claude-{secrets.token_hex(4)}-9"  # So no table can hold it.
    endpoint.checks = False  # Nor do the server's own tables know its top level.
    endpoint.models = [
        {
            "id": model_id,
            "display_name": "Claude Next",
            "max_input_tokens": 2_000_000,
            "max_tokens": 250_000,
            "capabilities": {
                "thinking": {
                    "supported": True,
                    "types": supported("adaptive", "enabled", but=["enabled"]),
                },
                "effort": {
                    "supported": True,
                    **supported("ultra", "high", "medium", "low", but=["medium"]),
                    "xhigh": None,
                },
            },
        }
    ]
    return model_id


def test_a_model_known_only_from_discovery_gets_its_own_dropdown_and_request(
    endpoint, make_session, model
):
    session = make_session(model=model)
    endpoint.reply("Hello")

    drawn = {element["key"]: element for element in session.ui_elements()}
    effort = drawn["anthropic_reasoning_effort"]
    session.configure(anthropic_reasoning_effort=effort["options"][-1]["value"])
    session.send("Hi")

    assert drawn["model"]["options"] == [{"value": model, "label": "Claude Next"}]
    assert [option["value"] for option in effort["options"]] == ["low", "high", "ultra"]
    assert effort["rich_ui"]["options"] == effort["options"]
    assert "anthropic_reasoning_budget_tokens" not in drawn
    [body] = endpoint.bodies
    assert (body["model"], body["max_tokens"]) == (model, 250_000)
    assert body["output_config"] == {"effort": "ultra"}
    assert body["thinking"] == {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("setting", "offered"),
    [
        ({"anthropic_reasoning_effort": "medium"}, "low, high, ultra"),
        ({"anthropic_reasoning_mode": "manual"}, "adaptive"),
    ],
)
def test_what_its_descriptor_rules_out_is_refused_before_any_request(
    endpoint, make_session, model, setting, offered
):
    with pytest.raises(ConfigError, match=offered):
        make_session(model=model).send("Hi", **setting)

    assert endpoint.requests == []
