import json
import re

import pytest

from turnkeep import Agent, ConfigError
from turnkeep.testing import Raw


def by_key(session):
    return {element["key"]: element for element in json.loads(json.dumps(session.ui_elements()))}


def test_model_dropdown_is_self_contained_and_takes_a_custom_id(endpoint, session):
    endpoint.models = [{"id": "claude-sonnet-5-6", "display_name": "Claude Sonnet 5.6"}]

    model = by_key(session)["model"]

    assert (model["ui_type"], model["type"], model["label"], model["icon"]) == (
        "config",
        "dropdown",
        "Model",
        "cpu",
    )
    assert model["options"] == [{"value": "claude-sonnet-5-6", "label": "Claude Sonnet 5.6"}]
    repeated = {key: model[key] for key in ("label", "options", "placeholder", "custom_value")}
    pinned = {
        "kind": "dropdown",
        "show_label": False,
        "placements": ["composer"],
        "default_pinned": True,
    }
    assert model["rich_ui"].items() >= (repeated | pinned).items()
    pattern = model["custom_value"]["pattern"]
    assert [bool(re.search(pattern, each)) for each in ("org/qwen3:8b", "", " ")] == [
        True,
        False,
        False,
    ]


def test_model_dropdown_stays_when_discovery_fails(endpoint, session):
    endpoint.routes["/v1/models"] = lambda _: Raw("Down", 500)

    assert by_key(session)["model"]["options"] == []


def test_effort_dropdown_follows_the_model(session):
    session.configure(model="claude-opus-4-5")
    effort = by_key(session)["anthropic_reasoning_effort"]
    session.configure(model="claude-haiku-4-5")

    assert (effort["type"], effort["icon"], effort["rich_ui"]["show_icon"]) == (
        "select",
        "sliders",
        False,
    )
    assert [option["value"] for option in effort["rich_ui"]["options"]] == ["low", "medium", "high"]
    assert "anthropic_reasoning_effort" not in by_key(session)


def test_only_active_extensions_have_elements(session):
    assert by_key(session)["prompt_cache_ttl"]["value"] == "5m"
    session.configure(profile="generic")

    assert "prompt_cache_ttl" not in by_key(session)


def test_configure_never_stores_a_secret(session):
    with pytest.raises(ConfigError, match="never stores"):
        session.configure(api_key="sk-very-secret", max_tokens=5)

    assert session.overrides == {}


def test_local_model_is_not_offered_claudes_features():
    assert "prompt_cache_ttl" not in by_key(Agent(local=True).session())
