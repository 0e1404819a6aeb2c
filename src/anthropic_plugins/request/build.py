"""The request as the provider starts it, and as it finally goes out."""

from anthropic_plugins.endpoints.profiles import Profile, profile_of, signer_of
from anthropic_plugins.errors import Unshown
from anthropic_plugins.request.options import apply_options, want_beta
from anthropic_plugins.request.outgoing import Outgoing, outgoing_copy
from anthropic_plugins.request.recovery import in_force
from anthropic_plugins.request.repairs import Target
from anthropic_plugins.request.setup_changes import costs_more_than_replacing
from anthropic_plugins.request.system_cuts import SystemCuts
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.parts import text_block
from turnkeep.core.plugins import RequestState
from turnkeep.util.jsonio import Json, dumps


def target_of(state: RequestState) -> Target:
    config, tags = state["config"], frozenset(state["capabilities"])
    profile = profile_of(config)
    policy = config["unsigned_thinking"] or profile.unsigned_thinking
    return Target(signer_of(config), state["model"]["id"], tags, profile, policy)


def outgoing_of(state: RequestState) -> Outgoing:
    """The outgoing copy of a request that has been started."""
    outgoing: Outgoing = state["features"]["outgoing"]
    return outgoing


def amendments(state: RequestState) -> list[Json]:
    """A new prefix, once the changes of the system prompt have come to cost more than that."""
    history = state["history"]
    is_change = any(entry.kind == "setup" for entry in history.unanswered)
    if not (is_change and history.reply and history.setup) or state["features"].get("internal"):
        return []
    outgoing = outgoing_copy(history, target_of(state), state["amendments"], state["cache"])
    if outgoing.appends and costs_more_than_replacing(
        outgoing.declared, dict(history.setup), outgoing.text_change_bytes(), outgoing.messages()
    ):
        notice = "The system prompt is replaced, which now costs less than sending its changes."
        return [{"type": "replace_setup", "notice": notice}]
    return []


def start(state: RequestState, cuts: SystemCuts) -> None:
    config, model, request = state["config"], state["model"], state["request"]
    profile = profile_of(config)
    outgoing = outgoing_copy(
        state["history"], target_of(state), state["amendments"], state["cache"]
    )
    payload = request["payload"]
    payload["model"] = model["id"]
    payload["max_tokens"] = config["max_tokens"] or _default_max_tokens(state, profile)
    if system := [*cuts.texts(state, outgoing), *outgoing.leading_system]:
        as_one = len(system) == 1 or profile.joins_blocks
        payload["system"] = "\n\n".join(system) if as_one else [text_block(text) for text in system]
    if outgoing.has_replaced_setup:
        state["accumulator"]["_metadata"]["replaced_setup"] = True
    payload["messages"] = outgoing.messages()
    request["url"] = _url(state)
    request["timeout"] = config["timeout"]
    request["betas"] += [*config["betas"], *config["beta_headers"]]
    for beta in sorted(outgoing.betas):
        want_beta(request, beta)
    state["features"] |= {"outgoing": outgoing, "setup": outgoing.declared}
    state["notices"] += _notices(state, outgoing)


def finish(state: RequestState) -> tuple[Json, dict[str, str]]:
    """The body and the headers, once extensions have had their say and raw options the last."""
    config, request = state["config"], state["request"]
    if request["url"] != _url(state):
        raise ConfigError(
            "An extension changed the request's url. A credential goes only to base_url: set that."
        )
    betas = list(dict.fromkeys(request["betas"]))
    payload = apply_options(request["payload"], config["request_options"], betas)
    if mark_cache := state["features"].get("mark_cache"):  # Only now is the prefix known.
        payload = mark_cache(state, payload)
    headers = request["headers"] | ({"anthropic-beta": ",".join(betas)} if betas else {})
    return payload, headers


def encode(state: RequestState, payload: Json) -> bytes:
    body = dumps(payload | {"messages": outgoing_of(state).with_encoded(payload["messages"])})
    return Unshown(body) if "mcp_servers" in payload else body


def _url(state: RequestState) -> str:
    return f"{state['config']['base_url']}/v1/messages"


def _default_max_tokens(state: RequestState, profile: Profile) -> int:
    model = state["model"]
    limits = [model.get("max_tokens") or profile.default_max_tokens]
    if profile.platform == "aws.bedrock":  # It takes max_tokens out of the quota beforehand.
        limits.append(profile.default_max_tokens)
    # Some servers, such as vLLM, refuse a request whose input and max_tokens pass the window.
    if (window := model["max_input_tokens"]) and not model.get("max_tokens"):
        room = window * 9 // 10 - state["features"].get("context_tokens", 0)
        limits.append(max(room, window // 10, 1))
    learned = in_force(state, "max_tokens")
    limits += [each["limit"] for each in learned if each["model"] == model["id"]]
    return int(min(limits))


def _notices(state: RequestState, outgoing: Outgoing) -> list[NoticeEvent]:
    history, model, notices = state["history"], state["model"], []
    is_change = any(entry.kind == "setup" for entry in history.unanswered)
    if is_change and history.reply and not outgoing.appends:
        words = "The system prompt or tools changed; this model takes that only as a new prefix."
        notices.append(NoticeEvent("setup", words))
    if serves := model.get("served_by"):
        words = f"This server has no model {model['id']}, and answers with {serves} instead."
        notices.append(NoticeEvent("model", words))
    return notices
