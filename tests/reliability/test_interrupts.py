"""Ctrl-C and forks come at any moment, and must leave no lock or claim behind."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from reliability.phases import PATIENCE

from turnkeep.store.database import Database
from turnkeep.util.interrupts import Uninterrupted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def pressed_at(moment, work):
    """What Ctrl-C at that call or return of the work raises. None if the work is shorter."""
    events = count()

    def press(*_):
        if next(events) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(press)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return error
    assert next(events) <= moment, "Ctrl-C was swallowed"
    return None


def test_ctrl_c_anywhere_in_an_edit_leaves_the_session_free(session):
    def edit():
        session.extend([{"role": "user", "content": "Hi"}])

    kept = []  # As a REPL keeps a traceback, and with it all that is suspended.
    with ThreadPoolExecutor() as pool:
        while error := pressed_at(7 * len(kept), edit):
            kept.append(error)
            pool.submit(session.rewind, 0).result(PATIENCE)

    assert len(kept) > 50


def test_second_ctrl_c_does_not_wait():
    reached = []

    with pytest.raises(KeyboardInterrupt), Uninterrupted():
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)

    assert reached == [1]


def test_child_forked_during_a_write_can_read_the_session(session, monkeypatch):
    session.extend([{"role": "user", "content": "Hi"}])
    run, writing, forked = Database.run, threading.Event(), threading.Event()

    def held(database, work, *, write, **options):
        if write:
            writing.set()
            forked.wait()
        return run(database, work, write=write, **options)

    def read():
        assert [each["content"] for each in session.messages] == ["Hi"]

    monkeypatch.setattr(Database, "run", held)
    with ThreadPoolExecutor(1) as writer:
        writer.submit(session.extend, [{"role": "assistant", "content": "Hello"}])
        assert writing.wait(PATIENCE)
        child = multiprocessing.get_context("fork").Process(target=read)
        child.start()
        child.join(PATIENCE)
        child.kill()
        forked.set()

    assert child.exitcode == 0
