import pytest

from turnkeep import ProviderRequestCancelled
from turnkeep.testing import tool_use

WAIT = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(params=["ask", "auto"])
def runner(coder, request):
    if request.param == "auto":
        request.getfixturevalue("sandbox")
    return coder(mode=request.param, allow=["shell"])


def test_output_shows_while_a_command_runs_and_is_kept_on_a_cancel(runner, endpoint):
    endpoint.reply(tool_use("shell", {"command": "seq 30; sleep 600"})).reply("Fine.")

    with pytest.raises(ProviderRequestCancelled), runner.session.stream("Go.") as stream:
        for event in stream:
            if event.type == "progress" and event.data["output"].endswith("30"):
                assert event.data["output"].split() == [*map(str, range(11, 31))]
                stream.cancel()
    runner.session.send("Never mind.")

    assert "29\\n30\\n[interrupted" in str(endpoint.bodies[-1])


def test_a_job_outlasts_its_turn_and_each_look_gives_what_is_new(runner, put, eventually):
    started = runner.sh(f"{WAIT}; rm go; seq 300; {WAIT}; echo last; exit 3", background=True)
    (job,) = runner.workspace.jobs.list("test")
    put({"go": ""})
    eventually(lambda: job.tail().endswith("300"))

    assert started == "[job 1 is running]"
    assert runner.call("job", id=1).split("\n") == [*map(str, range(1, 301)), started]
    put({"go": ""})
    assert runner.call("job", id=1, wait=60) == "error: last\n[exit status 3]"


def test_a_job_is_stopped_by_its_session_or_with_the_workspace(runner, folder):
    for _ in range(2):
        runner.sh("sleep 600", background=True)
    first, second = runner.workspace.jobs.list("test")

    assert runner.call("job", id=1, stop=True) == "[job 1 was stopped]"
    runner.session = runner.agent.session("another")
    assert "There is no job 2" in runner.call("job", id=2, stop=True)
    assert not first.is_running and second.is_running
    runner.workspace.close()
    assert not second.is_running
