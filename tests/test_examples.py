import json
import runpy
import threading

from support import ROOT, results_in

from turnkeep.testing import Script, tool_use


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_guard_refuses_a_call_and_withholds_an_answer(endpoint, capsys):
    refunds = [tool_use("refund", {"order": 7, "amount": n}) for n in (5000, "5000", "all", 20)]
    endpoint.reply(*refunds).reply("It went to card 4111 1111 1111 1111.")

    example("guard")("Refund order 7.", **endpoint.config)

    assert [r.get("is_error", False) for r in results_in(endpoint.bodies[1])] == [True] * 3 + [
        False
    ]
    assert capsys.readouterr().out == "Withheld: The answer held a card number.\n"


def test_researchers_run_side_by_side_and_count_in_the_report(endpoint, capsys):
    both_asked = threading.Barrier(2, timeout=60)

    def respond(request):
        if "tools" not in request.body:
            both_asked.wait()
            return Script(f"About {request.body['messages'][0]['content'][0]['text']}")
        if results := results_in(request.body):
            report = {"findings": [each["content"] for each in results], "conclusion": "Both."}
            return Script(json.dumps(report))
        return Script([tool_use("researcher", {"task": city}) for city in ("Lima", "Quito")])

    endpoint.responder = respond
    example("research")("Compare them.", **endpoint.config)

    assert capsys.readouterr().out.splitlines() == [
        "Researching: Lima",
        "Researching: Quito",
        "- About Lima",
        "- About Quito",
        "Both. (20 tokens, researchers included)",
    ]


def test_budget_stops_one_tenant_even_after_a_delete(endpoint, make_agent, store, capsys):
    endpoint.responder = lambda _: Script("Hi.", usage={"input_tokens": 1, "output_tokens": 10**6})
    ask = example("budget")

    ask("acme", "Hello.", store=store, **endpoint.config)
    make_agent().sessions.delete_all(owner="acme")
    for tenant in ("acme", "other"):
        ask(tenant, "Hello.", store=store, **endpoint.config)

    refusal = "Refused: acme has spent its $5 for this month."
    assert capsys.readouterr().out.splitlines() == ["Hi.", refusal, "Hi."]
    assert len(endpoint.requests) == 2
