import os
import subprocess
import sys
import threading

import pytest

# The pauses let one thread's fork begin while another's is ending.
FORKING = """
import os, sys, threading, time
import concurrent.futures.thread  # Imported later, its own lock would keep the forks apart.

os.register_at_fork(before=lambda: time.sleep(0.03))
from turnkeep import Agent

class SlowToLeave(type(threading.RLock())):
    def __exit__(self, *_):
        self.release()
        time.sleep(0.005)

agent = Agent(store=sys.argv[1])
agent._spec.store.database._lock = SlowToLeave()
sys.unraisablehook = lambda _: os._exit(1)

def fork_often():
    for _ in range(3):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)

threads = [threading.Thread(target=fork_often) for _ in range(2)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
agent.session("after")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_that_fork_at_once_do_not_leave_the_store_locked(store):
    subprocess.run([sys.executable, "-c", FORKING, store], check=True, timeout=120)


def test_claims_are_still_kept_after_their_thread_once_failed_to_start(
    endpoint, make_agent, session, monkeypatch
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", refuse)
        session.rewind(0)
    endpoint.reply("Never sent", header_delay=120)

    with session.stream("Hi") as stream:
        request = endpoint.wait_for_request()
        make_agent().cancel(stream.request_id)

        assert request.hung_up.wait(30)
