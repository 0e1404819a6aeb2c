"""Tests on the hosted API, which costs money:

    TURNKEEP_TEST_HOSTED_KEY=sk-ant-... pytest tests/hosted

ANTHROPIC_API_KEY does not switch it on. Each test also runs against a scripted server, always,
which checks the test's own code and proves nothing about the hosted API.
"""

import os

import pytest
from doctor.stand_in import StandIn

KEY = "TURNKEEP_TEST_HOSTED_KEY"
MODEL = os.environ.get("TURNKEEP_TEST_HOSTED_MODEL", "claude-sonnet-5-6")
# Read now: the `home` fixture removes them, and a user behind a proxy needs them.
PROXIES = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}


@pytest.fixture(params=["scripted", "hosted"])
def claude(request, monkeypatch):
    """Settings for an Agent."""
    if request.param == "hosted":
        if not os.environ.get(KEY):
            pytest.skip(f"costs money: set {KEY} to run it")
        for name, value in PROXIES.items():
            monkeypatch.setenv(name, value)
        return {"api_key_env": KEY, "model": MODEL, "max_tokens": 4096}
    server, on = request.getfixturevalue("scripted_endpoint"), {"supported": True}
    server.responder, server.api_key = StandIn(), "sk-test-the-only-key"
    server.models[0] |= {
        "max_input_tokens": 1_000_000,
        "max_tokens": 128_000,
        "capabilities": {
            "thinking": on | {"types": {"adaptive": on}},
            "effort": on | {"low": on, "high": on},
            "compaction": on | {"summarize": on},
        },
    }
    return server.config
