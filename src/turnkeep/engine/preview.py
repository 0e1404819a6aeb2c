"""The next request, made from a copy of the history. Nothing is stored, and no claim is needed."""

from collections.abc import Sequence

from turnkeep.core.converter import Converter
from turnkeep.core.history import Entry, History
from turnkeep.core.plugins import RequestState
from turnkeep.core.registry import Active
from turnkeep.engine.layers import Layers
from turnkeep.engine.model import ModelCaller, Request
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tokens import TokenCount, context_tokens
from turnkeep.engine.turn_input import TurnInput
from turnkeep.store.journal import Journal
from turnkeep.store.sessions import SessionRow
from turnkeep.tools.calls import close_calls
from turnkeep.util.jsonio import Json, copy


def continued(entries: Sequence[Entry], converter: Converter, added: Sequence[Entry]) -> History:
    history = History(entries)
    history.extend([*close_calls(history, (), converter), *added])
    return history


def next_request(
    layers: Layers, history: History, converter: Converter, active: Active
) -> RequestState:
    model = ModelCaller(layers, active, Journal(None, SessionRow(id="")), converter, "preview")
    return model.prepare(Request(active, converter, history, {}), [])


async def count_tokens(spec: AgentSpec, journal: Journal, prompt: str | None) -> TokenCount:
    stored = await journal.run(journal.refresh)
    overrides = journal.row.overrides
    config, converter = spec.layers.config(overrides), spec.layers.converter(overrides)
    added = [] if prompt is None else [TurnInput(prompt, {}).entry(converter, config)]
    changes = spec.setup_change(stored, config)
    history = continued(stored.entries, converter, [*added, *changes])
    converter.provider.check_ready(config)
    active = await spec.layers.activate(config)
    if history.prompt and (
        count := await active.provider.count_tokens(
            next_request(spec.layers, history, converter, active)
        )
    ):
        return TokenCount(count)
    return TokenCount(context_tokens(history, converter), is_estimate=True)


def request_body(layers: Layers, journal: Journal) -> Json:
    """What the provider would send for the history as it stands."""
    entries, overrides = journal.refresh().entries, journal.row.overrides
    config, converter = layers.config(overrides), layers.converter(overrides)
    active = layers.registry.activate(config, converter.provider.select_model(config, []))
    state = next_request(layers, continued(entries, converter, []), converter, active)
    return dict(copy(state["request"]["payload"]))
