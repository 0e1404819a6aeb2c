"""One failure has the same category, status and request id wherever it is seen."""

import json
import logging
import os
import pickle

import pytest
from support import run_turnkeep, within_rounds

from turnkeep import ProviderError
from turnkeep.core.plugins import Extension
from turnkeep.core.registry import installed_plugins
from turnkeep.testing import Raw, stream_events
from turnkeep.testing.script import Script, frame

HEADERS = {"request-id": "req_42", "retry-after": "0"}
START, *_ = stream_events(Script().message("m"))
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}


def refusal(status, kind, words="No"):
    return Raw.error(status, kind, words, HEADERS)


def stream(*events):
    return Raw(b"".join(map(frame, events)), 200, "text/event-stream", HEADERS)


FAILURES = {
    "invalid_request": (refusal(400, "invalid_request_error"), 400, False),
    "too_long": (refusal(400, "invalid_request_error", "prompt is too long"), 400, False),
    "authentication": (refusal(401, "authentication_error"), 401, False),
    "billing": (refusal(402, "billing_error"), 402, False),
    "permission": (refusal(403, "permission_error"), 403, False),
    "not_found": (refusal(404, "not_found_error"), 404, False),
    "rate_limit": (refusal(429, "rate_limit_error"), 429, True),
    "server": (Raw("<h1>Bad gateway</h1>", 502, "text/html", HEADERS), 502, True),
    "overloaded": (stream(START, OVERLOADED), 200, True),
    "protocol": (stream(START), None, True),
}


def expected(category):
    _, status, retryable = FAILURES[category]
    fields = {"category": category, "status": status, "retryable": retryable}
    return fields | {"provider_request_id": "req_42"}


@pytest.mark.parametrize("category", FAILURES)
def test_error_reaches_caller_hook_event_log_and_store_alike(
    endpoint, make_session, caplog, category
):
    hooked, notices = [], []

    class Watcher(Extension):
        name = "watcher"

        def recover(self, state, error):
            hooked.append(error.to_dict())

    caplog.set_level(logging.INFO, "turnkeep")
    endpoint.responder = lambda _: FAILURES[category][0]
    session = make_session(plugins=[*installed_plugins(), Watcher], max_retries=1)

    with pytest.raises(ProviderError) as caught:
        notices.extend(event.details for event in within_rounds(session.stream("Hi")))

    error = caught.value.to_dict()
    assert error == expected(category) | {"message": str(caught.value)}
    assert hooked == [error]
    assert notices == [error] * error["retryable"]
    assert [record.error for record in caplog.records if hasattr(record, "error")] == [error]
    assert make_session().all_messages()[-1]["metadata"]["error"] == error
    assert pickle.loads(pickle.dumps(caught.value)).to_dict() == error


@pytest.mark.parametrize("category", ["rate_limit", "overloaded"])
def test_error_reaches_the_json_of_the_command_line(endpoint, category):
    endpoint.responder = lambda _: FAILURES[category][0]
    env = os.environ | {"ANTHROPIC_BASE_URL": endpoint.url}

    done = run_turnkeep("ask", "Hi", "--json", env=env)

    assert done.returncode == 1
    assert json.loads(done.stdout)["error"].items() >= expected(category).items()
