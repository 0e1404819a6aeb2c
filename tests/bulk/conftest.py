import json
from datetime import UTC, datetime

import pytest

from turnkeep.testing import Raw, Request, Script, check_request


def prompt_of(body):
    return [block for block in body["messages"][0]["content"] if block["type"] == "text"][-1][
        "text"
    ]


@pytest.fixture
def echo(endpoint):
    """Answers each prompt in capitals. Returns a function that lists the prompts it was sent."""
    endpoint.responder = lambda request: Script([prompt_of(request.body).upper()])
    return lambda: [prompt_of(body) for body in endpoint.bodies]


class BatchApi:
    """The routes as the SDK's types describe them. A batch ends once it was asked about twice."""

    def __init__(self, endpoint):
        self.batches = {}
        self.cancelled = []
        self.is_held = False
        self.answer = lambda body: Script([prompt_of(body).upper()])
        self.on_submit = self.on_poll = lambda: None
        self._polls = {}
        endpoint.routes["/v1/messages/batches"] = self._collection
        endpoint.routes["/v1/messages/batches/"] = self._member

    @property
    def prompts(self):
        return [sorted(prompt_of(r["params"]) for r in each) for each in self.batches.values()]

    def _collection(self, request: Request):
        if request.method == "GET":
            return Raw({"data": [self._shown(each) for each in self.batches]})
        betas = request.headers.get("anthropic-beta", "").split(",")
        for each in request.body["requests"]:
            assert "stream" not in each["params"]
            check_request(each["params"], version=request.headers["anthropic-version"], betas=betas)
        self.batches[batch_id := f"msgbatch_{len(self._polls)}"] = request.body["requests"]
        self._polls[batch_id] = 0
        return self.on_submit() or Raw(self._shown(batch_id))

    def _member(self, request):
        batch_id, _, action = request.path.removeprefix("/v1/messages/batches/").partition("/")
        if batch_id not in self.batches:
            return Raw.error(404, "not_found_error", "No such batch")
        if action == "results":
            lines = (json.dumps(self._line(each)) for each in reversed(self.batches[batch_id]))
            return Raw("\n".join(lines), content_type="application/x-jsonl")
        if action == "cancel":
            self.cancelled.append(batch_id)
        self._polls[batch_id] += 1
        return self.on_poll() or Raw(self._shown(batch_id))

    def _line(self, request):
        result = self.answer(request["params"])
        if isinstance(result, Script):
            message = result.message(request["params"]["model"])
            message["usage"] = message["usage"] | {"service_tier": "batch"}
            result = {"type": "succeeded", "message": message}
        return {"custom_id": request["custom_id"], "result": result}

    def _shown(self, batch_id):
        has_ended = self._polls[batch_id] > 1 and not self.is_held
        return {
            "id": batch_id,
            "processing_status": "ended" if has_ended else "in_progress",
            "created_at": datetime.now(UTC).isoformat(),
            "request_counts": {"processing": len(self.batches[batch_id])},
            "results_url": "/must/not/be/followed",
        }


@pytest.fixture
def batches(endpoint):
    return BatchApi(endpoint)


@pytest.fixture
def flags(endpoint, store):
    where = ["--base-url", endpoint.url, "--model", endpoint.model, "--profile", "anthropic"]
    return [*where, "--set", f"api_key={endpoint.config['api_key']}", "--store", store]
