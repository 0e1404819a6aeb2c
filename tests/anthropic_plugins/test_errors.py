import socket

import pytest

from turnkeep import Agent, ProviderError
from turnkeep.testing import Raw


@pytest.mark.parametrize(
    ("status", "kind", "category", "requests"),
    [
        (400, "invalid_request_error", "invalid_request", 1),
        (401, "authentication_error", "authentication", 1),
        (404, "not_found_error", "not_found", 1),
        (413, "request_too_large", "too_long", 1),
        (429, "rate_limit_error", "rate_limit", 3),
        (500, "api_error", "server", 3),
        (529, "overloaded_error", "overloaded", 3),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(
    endpoint, session, status, kind, category, requests
):
    endpoint.responder = lambda _: Raw.error(status, kind, "No", {"retry-after": "0"})

    with pytest.raises(ProviderError) as caught:
        session.send("Hi")

    error = caught.value
    assert (error.category, error.status, len(endpoint.requests)) == (category, status, requests)
    assert error.provider_request_id == f"req_{requests}"


@pytest.mark.parametrize("headers", [{"retry_after": "86400"}, {"x_should_retry": "false"}])
def test_a_retry_that_would_be_futile_is_not_waited_for(endpoint, session, headers):
    endpoint.fail(429, "rate_limit_error", **headers).reply("Unreached")

    with pytest.raises(ProviderError):
        session.send("Hi")


def test_permanent_500_of_llama_server_is_shown_and_not_retried(endpoint, make_session):
    endpoint.play(Raw({"error": {"code": 500, "message": "image input is not supported"}}, 500))

    with pytest.raises(ProviderError, match="image input is not supported"):
        make_session(profile="llama-server").send("Hi")


def test_error_that_is_not_json_is_bounded_and_printable(endpoint, session):
    endpoint.play(Raw("\x1b[2Jgone " * 100_000, 410, "text/plain"))

    with pytest.raises(ProviderError) as caught:
        session.send("Hi")

    assert len(str(caught.value)) < 800
    assert "\x1b" not in str(caught.value)


def test_server_that_is_down_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ProviderError, match=f"Check that {url} is up") as caught:
            Agent(base_url=url, model="m", max_retries=0).session().send("Hi")

    assert (caught.value.category, caught.value.retryable) == ("connection", True)


def test_wrong_key_is_named_even_when_no_model_was_chosen(endpoint):
    endpoint.routes["/v1/models"] = lambda _: Raw.error(401, "authentication_error", "Bad key")

    with pytest.raises(ProviderError, match="Check the key"):
        Agent(base_url=endpoint.url).session().send("Hi")
