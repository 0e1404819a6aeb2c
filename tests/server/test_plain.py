import base64

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from support import Gate, flat, get_weather, results_in, wait_until

from turnkeep import Tool, ToolContext
from turnkeep.server import create_app, stored_id
from turnkeep.testing import tool_use


def text(events):
    return "".join(event["text"] for event in events if event["type"] == "text")


def test_a_turn_submitted_to_one_server_is_run_by_another_and_followed_on_both(
    serve, endpoint, either_store
):
    endpoint.reply(tool_use("get_weather", {"city": "Lima"})).reply("It is mild in Lima.")
    agent = {"tools": [get_weather], "store": either_store}
    front = serve(agent, work=False)
    request_id = front.submit("Weather?")

    with front.listen("/sessions/a/events") as events:
        assert front.shown()["status"] == "queued"
        back = serve(agent)
        live = list(events)

    assert text(live) == text(back.follow(request_id)) == "It is mild in Lima."
    assert live[-1]["reply"]["text"] == "It is mild in Lima."
    assert [m["role"] for m in front.shown()["messages"]] == [
        *("user", "assistant", "tool", "assistant")
    ]
    assert front.get("/sessions/a/events").status_code == 204
    assert front.get("/sessions/a/events?request_id=none").status_code == 204


def test_dropping_the_connection_cancels_nothing_and_the_route_does(serve, endpoint):
    gate = Gate()
    endpoint.reply(tool_use("wait")).reply("Done.").reply("Half an ans", fault="stall")
    site = serve({"tools": [gate.wait]})
    first = site.submit("Go")
    with site.listen("/sessions/a/events") as events:
        next(events)
    wait_until(lambda: "open_streams 0.0" in site.get("/metrics").text)
    gate.opened.set()
    assert text(site.follow(first)) == "Done."

    site.submit("Again")
    with site.listen("/sessions/a/events") as events:
        next(event for event in events if event["type"] == "text")
        assert site.post("/sessions/a/cancel").json() == {"cancelled": True}
        *_, last = events

    assert (last["type"], last["category"]) == ("error", "cancelled")
    assert site.shown()["status"] == "stopped"
    assert site.post("/sessions/a/cancel").json() == {"cancelled": False}


def test_a_decision_and_a_result_queue_the_turn_again(serve, endpoint):
    calls = tool_use("get_weather", {"city": "Lima"}, id="w"), tool_use("locate", id="l")
    endpoint.reply(*calls).reply("Mild.")
    site = serve({"tools": [Tool(get_weather, approval=True), Tool(name="locate")]})
    site.follow(request_id := site.submit("Weather?"))

    def say(call, **body):
        return site.post(f"/sessions/a/calls/{call}", json=body).status_code

    assert [each["waits_for"] for each in site.shown()["pending"]] == ["approval", "result"]
    assert say("w", result="Forged.") == say("l", allow=True) == say("x", allow=True) == 409
    assert say("w") == say("w", allow="yes") == say("w", allow=True, input={"town": 1}) == 400
    assert say("w", allow=True, input={"city": "Quito"}) == say("l", result=None) == 200
    assert text(site.follow(request_id)) == "Mild."
    assert "18 °C in Quito" in str(results_in(endpoint.bodies[1])[0])
    assert say("w", allow=True) == 409


def test_steering_reaches_the_model(serve, endpoint):
    gate = Gate()
    endpoint.reply(tool_use("wait")).reply("Hola.")
    site = serve({"tools": [gate.wait]})
    request_id = site.submit("Go")
    gate.entered.wait(60)

    assert site.post("/sessions/a/steer", json={"text": "In Spanish."}).json() == {"steered": True}
    gate.opened.set()
    site.follow(request_id)

    assert flat(endpoint.bodies[1])[-1][1]["text"] == "In Spanish."
    assert site.post("/sessions/a/steer", json={"text": "Late."}).json() == {"steered": False}


def test_a_repeated_key_is_one_turn_and_an_attachment_arrives(serve, endpoint):
    endpoint.reply("At nine.")
    site = serve()
    file = {"url": "data:text/plain;base64," + base64.b64encode(b"Leave at 9.").decode()}
    fields = {"idempotency_key": "k", "attachments": [file | {"name": "notes.txt"}]}

    site.follow(request_id := site.submit("When?", **fields))

    assert site.submit("When?", **fields) == request_id
    assert "Leave at 9." in str(*endpoint.bodies)


def test_the_list_has_the_clients_ids_in_pages_and_a_delete_stops_the_turn(serve, endpoint):
    endpoint.reply("One.").reply("Two.").reply("Thr", fault="stall")
    site = serve()
    site.ask("Apples", "a")
    site.agent.session("the program's own", owner="ann")
    site.ask("Pears", "b:c")
    site.submit("Plums", "d")
    endpoint.wait_for_request(3)

    def ids(query=""):
        return [each["id"] for each in site.get(f"/sessions?{query}").json()]

    assert ids() == ["d", "b:c", "a"]
    assert ids("limit=1&after=b:c") == ids("query=apples") == ["a"]
    assert ids("status=running") == ["d"]
    assert site.delete("/sessions/d").status_code == 204
    assert ids() == ["b:c", "a"]


def test_prepare_gives_each_owner_a_context(serve, endpoint):
    def whoami(context: ToolContext[str]) -> str:
        return context.value

    endpoint.reply(tool_use("whoami")).reply("Done.")
    site = serve({"tools": [whoami]}, prepare=lambda info: (None, {"context": info["owner"]}))

    assert [e["content"] for e in site.ask("Who?") if e["type"] == "tool_result"] == ["ann"]
    assert site.agent.sessions.get(stored_id("ann", "a"))["owner"] == "ann"


def test_a_shutdown_tells_readers_to_rejoin_and_another_server_goes_on(serve, endpoint):
    endpoint.reply("A first try that", fault="stall").reply("The whole answer.")
    old = serve()
    request_id = old.submit("Go")

    with old.listen("/sessions/a/events") as events:
        next(event for event in events if event["type"] == "text")
        old.stop()
        *_, last = events

    assert (last["type"], last["category"], last["retryable"]) == ("error", "rejoin", True)
    assert serve().follow(request_id)[-1]["reply"]["text"] == "The whole answer."


@pytest.mark.parametrize("has_lifespan", [True, False])
def test_it_works_when_mounted(host, make_agent, endpoint, has_lifespan):
    endpoint.reply("Hello.")
    chat = create_app(make_agent(name="support"), authenticate=lambda request: "ann")
    app = Starlette(routes=[Mount("/chat", chat)], lifespan=chat.lifespan if has_lifespan else None)
    site = host(uvicorn.Server(uvicorn.Config(app, log_config=None)))
    site.base_url = site.url + "/chat"

    assert text(site.ask("Hi")) == "Hello."


def test_health_and_the_description_need_no_credentials(serve):
    site = serve()
    del site.headers["x-user"]
    description = site.get("/openapi.json").json()
    submit = description["paths"]["/sessions/{id}/turns"]["post"]
    schema = submit["requestBody"]["content"]["application/json"]["schema"]["$ref"]

    assert site.get("/health").json() == {"status": "ok"}
    assert description["components"]["schemas"][schema.rpartition("/")[2]]["required"] == ["prompt"]
    assert site.get("/metrics").status_code == 401
