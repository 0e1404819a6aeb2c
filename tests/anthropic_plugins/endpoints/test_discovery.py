import asyncio
import json
import logging
import threading
import time
from itertools import count
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from support import needs_recordings, recorded_exchanges

from turnkeep import Agent, ConfigError
from turnkeep.testing import Raw, Script

YES, NO = {"supported": True}, {"supported": False}
OFFICIAL = {
    "type": "model",
    "id": "claude-next",
    "display_name": "Claude Next",
    "created_at": "2027-02-01T00:00:00Z",
    "lifecycle": "active",
    "max_input_tokens": 2_000_000,
    "max_tokens": 9000,
    "capabilities": {
        "image_input": YES,
        "pdf_input": NO,
        "effort": {"supported": True, "low": YES, "max": NO, "xhigh": None},
        "context_management": {"supported": False, "compact_20260112": YES},
        "not_yet_invented": {"supported": True, "limit": 3},
    },
}


def answer_with(endpoint, answer):
    endpoint.routes["/v1/models"] = answer if callable(answer) else lambda _: answer


def ids(agent):
    return [model["id"] for model in agent.models()]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def age_the_cache(home, seconds):
    for path in (home / "cache" / "models").iterdir():
        listing = json.loads(path.read_bytes())
        path.write_text(json.dumps(listing | {"time": time.time() - seconds}))


def test_official_descriptor_keeps_its_raw_capabilities_and_gets_tags(endpoint, make_agent):
    endpoint.models = [OFFICIAL]

    [model] = make_agent().models()

    kept = {key: value for key, value in OFFICIAL.items() if key != "type"}
    assert {key: model[key] for key in kept} == kept
    assert {"effort", "effort.low", "images", "not_yet_invented"} <= {*model["tags"]}
    assert not any(tag.startswith(("context_management", "effort.x")) for tag in model["tags"])
    assert model["lacks"] == ["context_management", "documents", "effort.max"]


def test_openai_style_list_is_read_and_no_support_is_invented(endpoint, make_agent):
    entry = {"id": "claude-opus-5-5", "created": 86400, "owned_by": "vllm", "max_model_len": 4096}
    answer_with(endpoint, Raw({"object": "list", "data": [entry, {"id": 7}, "junk", {}]}))

    [model] = make_agent(profile="generic").models()

    assert model["display_name"] == "claude-opus-5-5"
    assert (model["created_at"], model["owned_by"]) == ("1970-01-02T00:00:00+00:00", "vllm")
    assert (model["max_input_tokens"], model["max_tokens"], model["tags"]) == (4096, None, [])


@needs_recordings
@pytest.mark.parametrize("folder", ["recordings", "endpoints/recordings"])
def test_recorded_lists_give_every_id(endpoint, make_agent, folder):
    exchanges = [exchange for _, exchange in recorded_exchanges(folder, "/v1/models")]
    assert exchanges
    for number, exchange in enumerate(exchanges):
        body = exchange["response"]["body"]
        answer_with(endpoint, Raw(body))
        listed = (json.loads(body) if isinstance(body, str) else body)["data"]

        assert ids(make_agent(api_key=f"key-{number}")) == [each["id"] for each in listed]


def test_real_server_lists_the_model_that_it_runs(live):
    assert any(each.startswith("scripted") for each in ids(Agent(**live)))


def test_pages_are_followed(endpoint, make_agent):
    def page(request):
        after = int(parse_qs(urlsplit(request.path).query).get("after_id", ["0"])[0]) + 1
        return Raw({"data": [{"id": str(after)}], "has_more": after < 3, "last_id": str(after)})

    answer_with(endpoint, page)

    assert ids(make_agent()) == ["1", "2", "3"]


@pytest.mark.parametrize(("is_endless", "requests"), [(False, 2), (True, 20)])
def test_paging_ends_though_the_server_never_says_so(endpoint, make_agent, is_endless, requests):
    numbers = count(step=is_endless)

    def page(_):
        name = f"model-{next(numbers)}"
        return Raw({"data": [{"id": name}], "has_more": True, "last_id": name})

    answer_with(endpoint, page)

    assert ids(make_agent())[0] == "model-0"
    assert len(endpoint.other_requests) == requests


@pytest.mark.parametrize(
    "answer",
    [
        Raw.error(401, "authentication_error", "Bad key sk-test-not-a-real-key " + "x" * 9000),
        Raw("<html>sk-test-not-a-real-key</html>", content_type="text/html"),
        Raw({"models": []}),
        Raw([]),
        Raw("[" * 100_000),
        Raw("", 307, headers={"location": "/elsewhere"}),
    ],
    ids=["refused", "html", "other shape", "list", "deep", "redirect"],
)
def test_failure_gives_no_models_and_one_short_redacted_warning(
    endpoint, make_agent, caplog, answer
):
    answer_with(endpoint, answer)
    endpoint.reply("Hello")
    agent = make_agent()

    assert agent.models() == []
    assert agent.session().send("Hi").text == "Hello"

    [warning] = warnings(caplog)
    assert endpoint.config["api_key"] not in warning
    assert len(warning) < 500
    assert len(endpoint.other_requests) == 1


def test_next_process_asks_only_for_the_message(endpoint, make_agent):
    endpoint.reply("One").reply("Two")

    for _ in range(2):
        make_agent().session().send("Hi")

    assert len(endpoint.other_requests) == 1


def test_cache_is_kept_apart_by_credential_and_holds_no_key(endpoint, make_agent, home):
    answer_with(endpoint, lambda r: Raw({"data": [{"id": r.headers["authorization"][-1]}]}))

    assert ids(make_agent(api_key="sk-tenant-a")) == ["a"]
    assert ids(make_agent(api_key="sk-tenant-b")) == ["b"]

    files = list((home / "cache" / "models").iterdir())
    assert len(files) == 2
    assert not any("sk-tenant" in path.name + path.read_text() for path in files)


@pytest.mark.parametrize("age", [86_401, -3600], ids=["expired", "from the future"])
def test_cache_expires(endpoint, make_agent, home, age):
    endpoint.reply("One").reply("Two")
    make_agent().session().send("Hi")
    age_the_cache(home, age)
    endpoint.models = [{"id": endpoint.model, "max_tokens": 4321}]

    make_agent().session().send("Hi")

    assert endpoint.bodies[1]["max_tokens"] == 4321


def test_last_good_list_serves_prompts_while_the_endpoint_cannot_list(endpoint, make_agent, home):
    endpoint.models = [{"id": endpoint.model, "max_tokens": 4321}]
    make_agent().models()
    age_the_cache(home, 86_401)
    answer_with(endpoint, Raw.error(500, "api_error", "Down"))
    endpoint.reply("Hello")

    make_agent().session().send("Hi")

    assert endpoint.bodies[0]["max_tokens"] == 4321


def test_damaged_or_unwritable_cache_does_no_harm(endpoint, make_agent, home):
    make_agent().models()
    [path] = (home / "cache" / "models").iterdir()
    path.write_text('{"time": "soon"')
    assert ids(make_agent()) == [endpoint.model]

    path.unlink()
    path.parent.rmdir()
    path.parent.touch()
    assert ids(make_agent()) == [endpoint.model]


def test_hanging_list_holds_up_one_prompt_briefly_and_the_next_not_at_all(
    endpoint, make_agent, monkeypatch
):
    monkeypatch.setattr("turnkeep.core.discovery.PATIENT_SECONDS", 3600)
    released = threading.Event()
    answer_with(endpoint, lambda _: Raw({"data": [], "released": released.wait(100)}))
    endpoint.reply("One").reply("Two")

    try:
        assert [make_agent().session().send("Hi").text for _ in range(2)] == ["One", "Two"]
    finally:
        released.set()
    assert len(endpoint.other_requests) <= 1


async def test_many_first_prompts_share_one_listing(endpoint, make_agent):
    for _ in range(10):
        endpoint.reply("Hello")
    agent = make_agent()

    await asyncio.gather(*(agent.session().asend("Hi") for _ in range(10)))

    assert len(endpoint.other_requests) == 1


def test_only_model_is_chosen_and_several_are_offered(endpoint, make_agent):
    endpoint.reply("Hello")
    make_agent(profile="generic", model=None).session().send("Hi")
    assert endpoint.bodies[0]["model"] == endpoint.model

    endpoint.models = [{"id": "first"}, {"id": "second"}]
    with pytest.raises(ConfigError, match="lists first, second"):
        make_agent(profile="generic", model=None, api_key="another").session().send("Hi")


def test_changing_a_returned_descriptor_changes_no_later_one(make_agent):
    agent = make_agent()
    agent.models()[0]["tags"].append("made up")

    assert "made up" not in agent.models()[0]["tags"]


def test_failure_before_a_prompt_is_warned_of_once(endpoint, make_session, home, caplog):
    del endpoint.routes["/v1/models"]
    endpoint.reply("Ok").reply("Ok")

    make_session().send("Hi")
    age_the_cache(home, 301)
    make_session().send("Hi")

    assert len(endpoint.other_requests) == 2
    assert [each.levelname for each in caplog.records if "Cannot list" in each.message] == [
        "WARNING"
    ]


def test_new_tenant_does_not_scan_the_files_of_the_others(make_agent, monkeypatch):
    scans, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: scans.append(path.name) or iterdir(path))

    for number in range(3):
        assert make_agent(api_key=f"sk-tenant-{number}").models()

    assert scans.count("models") == 1


def test_compaction_on_demand_is_discovered_and_rules_out_the_threshold(endpoint, make_session):
    on = {"supported": True}
    kinds = {"compaction": "summarize", "context_management": "compact_20260112"}
    endpoint.models[0]["capabilities"] = {key: on | {kind: on} for key, kind in kinds.items()}
    signed = {"type": "compaction", "content": "The gist.", "signature": "signed"}
    session, long = make_session(), {"usage": {"input_tokens": 600_000, "output_tokens": 1}}
    endpoint.responder = lambda request: (
        Script([signed], "compaction") if "compaction" in request.body else Script(["Ok"], **long)
    )
    session.send("Hi")

    assert session.compact() == "The gist."
    session.send("More")
    session.send("More")

    assert endpoint.bodies[-1]["messages"][0]["content"] == [signed]
    assert not any("context_management" in body for body in endpoint.bodies)


def test_list_is_asked_for_again_where_the_beta_is_refused(endpoint, make_agent):
    refusal, listing = Raw.error(400, "invalid_request_error", "No"), endpoint.routes["/v1/models"]
    endpoint.routes["/v1/models"] = lambda r: (
        refusal if "anthropic-beta" in r.headers else listing(r)
    )

    assert [model["id"] for model in make_agent().models()] == [endpoint.model]


def test_model_known_only_by_its_name_has_its_context_management(make_agent):
    controls = make_agent().models()[0]["anthropic_reasoning_controls"]

    assert "clear_tool_uses_20250919" in controls["context_management"]
