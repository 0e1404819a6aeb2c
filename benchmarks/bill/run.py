"""The input bill of each client under the documented cache rules. It prints the README's table.

Give the names of clients to run only those.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import count, product
from pathlib import Path

from cases import CALLS, CASES, MODEL, ROUNDS, prose
from clients import CLIENTS

from turnkeep.testing import PromptCache, Script, ScriptedEndpoint, tool_use

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

import environments  # noqa: E402

# chatlas caches all that it can by default, and has no setting between that and nothing.
SETTINGS = {"turnkeep": ["default"], "chatlas": ["default"]}


def responder(case):
    numbers = count()

    def respond(request):
        number = next(numbers)
        blocks = [prose(f"Answer {number}", 1000)]
        if request.body.get("tools") and number < ROUNDS:
            topics = (f"Topic {number}.{call}" for call in range(CALLS))
            blocks = [tool_use("look_up", {"topic": topic}) for topic in topics]
        # Long enough for requests that were sent together to arrive before any reply begins.
        return Script(blocks, delta_size=1000, header_delay=0.5 if case == "`map`" else 0)

    return respond


def measure(client):
    """A cache for each of its settings and each case."""
    with ExitStack() as stack:
        endpoints, command = {}, [HERE / "clients.py", client]
        for setting, case in product(SETTINGS.get(client, ["default", "system", "all"]), CASES):
            endpoint = stack.enter_context(ScriptedEndpoint(model=MODEL))
            endpoint.cache, endpoint.responder = PromptCache(), responder(case)
            endpoints[client, setting, case] = endpoint
            command += [setting, case, endpoint.url]
        home = stack.enter_context(tempfile.TemporaryDirectory())
        python = environments.python(None if client == "turnkeep" else "main")
        env = environments.variables(endpoint.url, home)
        subprocess.run([python, *command], env=env, cwd=home, check=True)
    refusals = [each for endpoint in endpoints.values() for each in endpoint.refusals]
    assert not refusals, refusals
    return {key: endpoint.cache for key, endpoint in endpoints.items()}


def main(clients):
    caches = {key: cache for client in clients for key, cache in measure(client).items()}
    # Clients word their requests differently, so all are held to the lowest.
    least = {
        case: min(cache.least_bill for key, cache in caches.items() if key[2] == case)
        for *_, case in caches
    }

    def cell(client, case):
        own = [cache for key, cache in caches.items() if key[::2] == (client, case)]
        # What is sent after a summary depends on who compacts, so there each is held to its own.
        ratios = [c.bill / (c.least_bill if case == "Compaction" else least[case]) for c in own]
        shown = dict.fromkeys(f"{each:.2f}" for each in (*ratios[:1], *sorted(ratios)[:1]))
        return " / ".join(shown)

    print(f"| | {' | '.join(least)} |\n|---|{'--:|' * len(least)}")
    for client in clients:
        print(f"| {client} | {' | '.join(cell(client, case) for case in least)} |")
    print("\nThe whole input bill of Compaction, each at its best, in plain tokens:")
    for client in clients:
        bills = [cache.bill for key, cache in caches.items() if key[::2] == (client, "Compaction")]
        print(f"{client}: {min(bills):,.0f}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CLIENTS))
