"""The interfaces: the actions that each reaches, and how it is started."""

from collections.abc import Callable, Collection
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gateway import servers
from wide import command_line, editor, library, terminal_app, web
from wide.jobs import OWNER
from wide.worker import tidy, worker

_TURN = {"turn": library.turn}


class Interface(NamedTuple):
    actions: Collection[str]
    started: Callable
    """Takes the model's URL. It yields a function from an Order to what was shown and its Cost."""
    owner: str | None = None
    """Of the sessions that it works on."""


@contextmanager
def _in_worker(perform, url):
    def run(order):
        started.call(tidy, order.folder)
        return perform(started, order)

    with worker(url) as started:
        yield run


def _library(api, actions, *more):
    def perform(worker, order):
        return worker.call(library.perform, api, actions, order, worker.pid)

    return Interface(actions, partial(_in_worker, perform), *more)


def _openai(url):
    def perform(worker, order):
        endpoint = {"provider": "openai", "base_url": f"{url}/v1", "api_key": servers.KEY}
        settings = {key: value for key, value in order.settings.items() if key != "profile"}
        order = replace(order, settings=settings | endpoint)
        return worker.call(library.perform, library.Async(), _TURN, order, worker.pid)

    return _in_worker(perform, url)


def _command_line(worker, order):
    return worker.call(command_line.perform, order)


@contextmanager
def _gateway(url):
    """Its client is the sync API, and its upstream the model."""

    def perform(worker, order):
        endpoint = {"base_url": gateway.url, "api_key": servers.KEY, "profile": "strict"}
        images = {"capabilities": {"images": True}}
        order = replace(order, settings=order.settings | endpoint | images)
        return worker.call(
            library.perform, library.Sync(), library.ACTIONS, order, gateway.process.pid
        )

    with TemporaryDirectory() as home:
        Path(home, "config.toml").write_text("[gateway]\ntolerate = true")  # For the images.
        with (
            servers.turnkeep(f"{url}/v1", Path(home)) as gateway,
            _in_worker(perform, gateway.url) as run,
        ):
            yield run


INTERFACES = {
    "sync": _library(library.Sync(), library.ACTIONS),
    "async": _library(library.Async(), library.ASYNC_ACTIONS),
    "hooks": _library(library.Hooked(), _TURN),
    "worker": _library(library.Async(), {"turn": library.submitted}),
    "openai": Interface(_TURN, _openai),
    "cli": Interface(command_line.ACTIONS, partial(_in_worker, _command_line)),
    "app": Interface(terminal_app.ACTIONS, partial(_in_worker, terminal_app.perform)),
    "editor": Interface(editor.ACTIONS, partial(_in_worker, editor.perform)),
    **{name: _library(library.Async(), actions, OWNER) for name, actions in web.ROUTES.items()},
    "gateway": Interface(("turn", "map_"), _gateway),
}
