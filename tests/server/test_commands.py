import subprocess
from contextlib import contextmanager

import httpx2
import pytest
from click.testing import CliRunner
from support import turnkeep_command

from turnkeep.cli.main import main
from turnkeep.testing import tool_use


@contextmanager
def running(*arguments):
    with subprocess.Popen(turnkeep_command(*arguments), stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
            child.terminate()
            assert child.wait(60) == 0
        finally:
            child.kill()


def test_api_and_worker_share_the_files_name_and_the_default_store(endpoint, tmp_path):
    endpoint.reply("Hello.")
    (file := tmp_path / "support.py").write_text(
        f"from turnkeep import Agent\nagent = Agent(**{endpoint.config!r})\n"
        "def prepare(info): return agent.derive(system=info['owner']), {}\n"
    )

    with (
        running("api", file, "--port", 0, "--key", "sesame", "--no-work") as api,
        running("worker", file, "--set", "max_tokens=77"),
    ):
        *_, url = api.stdout.readline().split()
        with httpx2.Client(base_url=url, timeout=60) as site:
            assert site.get("/sessions", headers={"authorization": "Bearer x"}).status_code == 401
            site.headers["authorization"] = "Bearer sesame"
            turn = site.post("/sessions/a/turns", json={"prompt": "Hi"}).json()
            assert '"text":"Hello."' in site.get("/sessions/a/events", params=turn).text

    assert url.startswith("http://127.0.0.1:")
    assert [(body["system"], body["max_tokens"]) for body in endpoint.bodies] == [("api", 77)]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("from turnkeep import Agent\nagent = Agent()", "no way to authenticate"),
        ("agent = 7", "has no agent"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
    ],
)
def test_api_refuses_to_start_and_says_why(tmp_path, source, words):
    (file := tmp_path / "support.py").write_text(source)

    result = CliRunner().invoke(main, ["api", str(file), "--port", "0"])

    assert result.exit_code == 2
    assert words in result.output


def test_a_killed_servers_turn_ends_on_another_and_its_tool_ran_once(endpoint, tmp_path):
    endpoint.reply(tool_use("pay")).reply("Void", fault="stall").reply("Paid.")
    (file := tmp_path / "support.py").write_text(
        "from turnkeep import Agent\n"
        f"def pay(): print('paid', file=open({str(tmp_path / 'ledger')!r}, 'a'), flush=True)\n"
        f"agent = Agent(tools=[pay], **{endpoint.config!r})\n"
        "def authenticate(request): return 'ann'\n"
    )
    command = turnkeep_command("api", file, "--port", 0)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doomed:
        try:
            url = doomed.stdout.readline().split()[-1]
            turn = httpx2.post(f"{url}/sessions/a/turns", json={"prompt": "Pay"}, timeout=60).json()
            endpoint.wait_for_request(2)
        finally:
            doomed.kill()
    with running("api", file, "--port", 0) as api:
        url = api.stdout.readline().split()[-1]
        events = httpx2.get(f"{url}/sessions/a/events", params=turn, timeout=60).text

    assert '"reply":{"text":"Paid."' in events
    assert (tmp_path / "ledger").read_text() == "paid\n"
