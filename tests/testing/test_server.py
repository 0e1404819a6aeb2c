"""The scripted server as any client sees it: here the bare SDK, or plain HTTP."""

import json
from http.client import HTTPConnection, IncompleteRead, RemoteDisconnected

import anthropic
import pytest

from turnkeep.testing import Raw, Script, redacted_thinking, thinking, tool_use

HELLO = {
    "model": "claude-sonnet-5-6",
    "max_tokens": 9,
    "messages": [{"role": "user", "content": "Hi"}],
}


@pytest.fixture
def client(scripted_endpoint):
    with anthropic.Anthropic(base_url=scripted_endpoint.url, api_key="fake", max_retries=0) as made:
        yield made


@pytest.fixture
def post(scripted_endpoint):
    connection = HTTPConnection(scripted_endpoint.url.removeprefix("http://"), timeout=60)

    def send(stream=True):
        connection.request("POST", "/v1/messages", json.dumps(HELLO | {"stream": stream}))
        return connection

    yield send
    connection.close()


def event_names(data):
    return [line[7:] for line in data.decode().splitlines() if line.startswith("event: ")]


def test_the_sdk_rebuilds_from_a_stream_what_an_ordinary_request_gives(scripted_endpoint, client):
    blocks = (
        thinking("Let me see…"),
        redacted_thinking(),
        "東京 it is",
        tool_use("f", {"a": [1, "é"]}),
    )
    scripted_endpoint.reply(*blocks, delta_size=3).reply(*blocks)

    with client.messages.stream(**HELLO) as stream:
        streamed = stream.get_final_message()
    ordinary = client.messages.create(**HELLO)

    def outline(message):
        content = [block.model_dump(exclude_none=True) for block in message.content]
        return content, message.stop_reason, message.usage.output_tokens

    assert outline(streamed) == outline(ordinary)
    assert (ordinary.stop_reason, bool(ordinary.content[0].signature)) == ("tool_use", True)


@pytest.mark.parametrize(
    ("at", "sent"), [("message_start", 0), ("text_delta", 2), (3, 3), ("message_stop", 5)]
)
def test_cut_ends_the_body_cleanly_just_before_its_event(scripted_endpoint, post, at, sent):
    scripted_endpoint.reply("Hello", fault="cut", at=at)

    assert len(event_names(post().getresponse().read())) == sent


def test_drop_breaks_the_connection(scripted_endpoint, post):
    scripted_endpoint.reply("Hello", fault="drop", at="message_delta")

    with pytest.raises(IncompleteRead) as caught:
        post().getresponse().read()

    assert event_names(caught.value.partial)[-1] == "content_block_stop"


def test_error_is_an_event_in_a_200_stream(scripted_endpoint, client):
    scripted_endpoint.reply("Hello", fault="error", at="content_block_stop")

    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as caught:
        list(client.messages.create(**HELLO, stream=True))

    assert caught.value.status_code == 200


def test_bad_frame_is_not_json(scripted_endpoint, client):
    scripted_endpoint.reply("Hello", fault="bad_frame", at=2)

    with pytest.raises(json.JSONDecodeError):
        list(client.messages.create(**HELLO, stream=True))


@pytest.mark.parametrize("script", [{"fault": "stall"}, {"header_delay": 600}], ids=str)
def test_a_wait_lasts_until_the_client_hangs_up(scripted_endpoint, post, script, streaming):
    scripted_endpoint.reply("Hello", **script)
    connection = post(streaming)
    request = scripted_endpoint.wait_for_request()

    assert request.waiting.wait(60)
    assert not request.hung_up.is_set()
    connection.close()
    assert request.hung_up.wait(60)


def test_slow_headers_and_deltas_still_end_in_a_whole_reply(scripted_endpoint, post):
    scripted_endpoint.reply("Hello", header_delay=0.01, delta_delay=0.01)

    assert event_names(post().getresponse().read())[-1] == "message_stop"
    assert not scripted_endpoint.requests[0].hung_up.is_set()


def test_faults_strike_an_ordinary_request_too(scripted_endpoint, post):
    for fault in ("error", "cut", "bad_frame", "drop"):
        scripted_endpoint.reply("Hello", fault=fault)

    overloaded = post(False).getresponse()
    assert (overloaded.status, json.load(overloaded)["type"]) == (529, "error")
    for _ in range(2):
        with pytest.raises(json.JSONDecodeError):
            json.load(post(False).getresponse())
    with pytest.raises(RemoteDisconnected):
        post(False).getresponse()


def test_a_misspelt_fault_is_not_a_silent_success():
    with pytest.raises(ValueError, match="no fault"):
        Script(["Hello"], fault="cutt")


def test_a_refusal_is_recorded_and_uses_up_no_script(scripted_endpoint, client):
    scripted_endpoint.reply("Kept")

    with pytest.raises(anthropic.BadRequestError, match="non-empty"):
        client.messages.create(**HELLO | {"messages": [{"role": "user", "content": ""}]})

    assert client.messages.create(**HELLO).content[0].text == "Kept"
    assert len(scripted_endpoint.refusals) == 1


def test_the_queue_comes_first_then_the_responder_then_a_404(scripted_endpoint, client):
    scripted_endpoint.fail(429, "rate_limit_error", retry_after="7")
    scripted_endpoint.responder = lambda request: Script([request.body["model"]])

    with pytest.raises(anthropic.RateLimitError) as caught:
        client.messages.create(**HELLO)
    assert caught.value.response.headers["retry-after"] == "7"
    assert client.messages.create(**HELLO).content[0].text == HELLO["model"]
    scripted_endpoint.responder = None
    with pytest.raises(anthropic.NotFoundError, match="no more replies"):
        client.messages.create(**HELLO)


@pytest.mark.parametrize(
    ("responder", "words"),
    [
        (lambda request: request.body["nothing"], "KeyError"),
        (lambda _: "Hello", "a Script or a Raw, not a str"),
        (lambda _: Script([tool_use("tag", {"names": {"a"}})]), "set is not JSON"),
        (lambda _: Script(["Hello"], delta_size=0), "delta_size"),
    ],
)
def test_a_responder_s_own_mistake_reaches_the_test(
    scripted_endpoint, client, streaming, responder, words
):
    scripted_endpoint.responder = responder

    with pytest.raises(anthropic.InternalServerError, match=words):
        client.messages.create(**HELLO, stream=streaming)


def test_a_lone_string_is_one_block_and_not_one_for_each_letter(scripted_endpoint, client):
    scripted_endpoint.play(Script("Hello"))

    assert [block.text for block in client.messages.create(**HELLO).content] == ["Hello"]


def test_key_and_window_are_enforced_once_set(scripted_endpoint, client):
    scripted_endpoint.api_key, scripted_endpoint.context_window = "right", 5

    with pytest.raises(anthropic.AuthenticationError):
        client.models.list()
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.with_options(api_key="right").messages.create(**HELLO)


def test_other_paths_go_to_routes(scripted_endpoint, client):
    scripted_endpoint.routes["/v1/messages/count_tokens"] = lambda _: Raw({"input_tokens": 7})

    counted = client.messages.count_tokens(model="m", messages=HELLO["messages"])

    assert (counted.input_tokens, scripted_endpoint.requests) == (7, [])
    assert [model.id for model in client.models.list()] == [scripted_endpoint.model]
