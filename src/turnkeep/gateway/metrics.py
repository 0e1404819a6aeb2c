"""Counts for Prometheus, by model and by the name of the client's key."""

import os

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from turnkeep.util.jsonio import Json

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Clients choose the model's name, and each name costs memory for good.
_MAX_MODELS = 200
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = ("input", "output", "cache_read_input", "cache_creation_input")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._models: set[str] = set()

        def counter(name: str, meaning: str, label: str) -> Counter:
            labels = ("model", "key", label)
            return Counter(f"turnkeep_gateway_{name}", meaning, labels, registry=registry)

        self._requests = counter("requests", "Requests, by HTTP status.", "status")
        self._errors = counter("errors", "Failures, in a stream or before it.", "type")
        self._tokens = counter("tokens", "Tokens of finished replies.", "type")
        self._first_token = Histogram(
            "turnkeep_gateway_time_to_first_token_seconds",
            "From a request's arrival to the upstream's first output.",
            ("model", "key"),
            buckets=_SECONDS,
            registry=registry,
        )

    def count(self, line: Json, first_token_seconds: float | None) -> None:
        """`line` is the request's line in the log."""
        model = line.get("model", "")
        if len(self._models) < _MAX_MODELS and line.get("status") != 404:
            self._models.add(model)
        labels = model if model in self._models else "other", line.get("key", "")
        self._requests.labels(*labels, line.get("status", "")).inc()
        if "error" in line:
            self._errors.labels(*labels, line["error"]).inc()
        for kind in _TOKENS:
            if (tokens := line.get(f"{kind}_tokens", 0)) > 0:
                self._tokens.labels(*labels, kind).inc(tokens)
        if first_token_seconds is not None:
            self._first_token.labels(*labels).observe(first_token_seconds)

    def render(self) -> bytes:
        registry = self._registry
        if SHARED_FOLDER_VARIABLE in os.environ:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
