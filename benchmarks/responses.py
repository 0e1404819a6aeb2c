"""The CPU of a burst of deltas over the Responses API: turnkeep, and the OpenAI SDK's helper."""

import multiprocessing

import openai
from measure import least_cpu

from turnkeep import Agent
from turnkeep.testing import Raw, Script, ScriptedResponses

DELTAS, PIECE = 20_000, "word "


def serve(pipe):
    """In a process of its own, so that its CPU does not count."""
    script = Script([PIECE * DELTAS], delta_size=len(PIECE))
    with ScriptedResponses(checks=False) as endpoint:

        def respond(request):
            return Raw.events(endpoint.events(script, endpoint.response(script, request)))

        endpoint.responder = respond
        pipe.send(endpoint.config)
        pipe.recv()


def main():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    config = ours.recv()
    agent = Agent(**config)
    client = openai.OpenAI(base_url=config["base_url"], api_key=config["api_key"])

    def turnkeep():
        pieces = [event.text for event in agent.session().stream("Go") if event.type == "text"]
        assert "".join(pieces) == PIECE * DELTAS

    def helper():
        with client.responses.stream(model=config["model"], input="Go", store=False) as stream:
            pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
            assert "".join(pieces) == stream.get_final_response().output_text == PIECE * DELTAS

    seconds = {}
    for run in (turnkeep, helper):
        run()
        seconds[run] = least_cpu(run)
        print(f"{run.__name__}: {seconds[run] / DELTAS * 1e6:.1f} µs for each delta")
    print(f"ratio: {seconds[turnkeep] / seconds[helper]:.2f}")


if __name__ == "__main__":
    main()
