import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import httpx2
import pytest
from support import ROOT, live_setting, wait_until

pytest.importorskip("ag_ui", reason="needs the server extra")

from turnkeep.core.listening import listen, url_of
from turnkeep.server import create_app
from turnkeep.server.serving import Server


async def by_header(request):
    return request.headers.get("x-user")


class Site(httpx2.Client):
    """A client of one server, as the owner ann."""

    def __init__(self, url):
        super().__init__(base_url=url, headers={"x-user": "ann"}, timeout=60)
        self.url = url

    def submit(self, prompt, session="a", **fields):
        response = self.post(f"/sessions/{session}/turns", json={"prompt": prompt, **fields})
        assert response.status_code == 202, response.text
        return response.json()["request_id"]

    @contextmanager
    def listen(self, path, body=None):
        with self.stream("POST" if body else "GET", path, json=body) as response:
            assert response.status_code == 200, response.read()
            lines = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
            yield map(json.loads, lines)

    def hear(self, path, body=None):
        with self.listen(path, body) as events:
            return list(events)

    def follow(self, request_id, session="a"):
        return self.hear(f"/sessions/{session}/events?request_id={request_id}")

    def ask(self, prompt, session="a", **fields):
        return self.follow(self.submit(prompt, session, **fields), session)

    def shown(self, session="a"):
        return self.get(f"/sessions/{session}").json()


@pytest.fixture
def host(make_agent):
    """Runs a uvicorn server in a thread, on a loopback port."""
    with ExitStack() as stack:

        def start(server, port=0):
            listener = stack.enter_context(listen("127.0.0.1", port))
            url = url_of(listener)
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()

            def stop():
                server.should_exit = True
                thread.join()

            stack.callback(stop)
            wait_until(lambda: server.started)
            site = stack.enter_context(Site(url))
            site.stop = stop
            return site

        yield start


@pytest.fixture
def serve(host, make_agent):
    """Each call is another server on the same store. `agent` has the Agent's arguments."""

    def start(agent=None, static=None, port=0, **options):
        made = make_agent(name="support", **(agent or {}))
        app = create_app(made, **{"authenticate": by_header, "grace": 0, **options})
        if static:
            app.mount("/", static)
        site = host(Server(app), port)
        site.agent = made
        return site

    return start


@pytest.fixture(scope="session")
def js():
    """Runs the body of an async function under Node. Its globals last from call to call."""
    node = live_setting(
        "TURNKEEP_TEST_NODE", "Node 22 or later, and npm install in tests/server/node"
    )
    command, pipe = [node, ROOT / "tests/server/node/driver.js"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8") as child:

        def run(code, **variables):
            print(json.dumps({"code": code, "variables": variables}), file=child.stdin, flush=True)
            outcome = json.loads(child.stdout.readline())
            assert "error" not in outcome, outcome["error"]
            return outcome.get("value")

        yield run
