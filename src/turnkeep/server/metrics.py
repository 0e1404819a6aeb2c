"""Counts for Prometheus, of this process. No label names an owner or a session."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "turnkeep_server_requests", "Requests.", ("route", "status"), registry=registry
        )
        self.seconds = Histogram(
            "turnkeep_server_response_seconds",
            "From a request's arrival to the start of its response.",
            ("route",),
            registry=registry,
        )
        self.errors = Counter(
            "turnkeep_server_errors",
            "Errors, in a stream or before it.",
            ("category",),
            registry=registry,
        )
        self.streams = Gauge("turnkeep_server_open_streams", "Open streams.", registry=registry)
