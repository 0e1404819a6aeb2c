from gateway.rig import DROP, delta, finish
from prometheus_client.parser import text_string_to_metric_families

from turnkeep.gateway.metrics import Metrics


def test_requests_tokens_delay_and_errors_are_counted_by_model_and_key(
    configure, start, upstream, monkeypatch
):
    monkeypatch.setenv("ANNS_KEY", "key-of-ann")
    configure('[gateway.keys]\nann = { key_env = "ANNS_KEY" }\nci = "key-of-ci"')
    gateway = start(upstream=upstream.url)
    upstream.stream(
        delta(content="So."), finish() | {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    )
    upstream.stream(delta(content="So"), DROP)

    for key in ("key-of-ann", "key-of-ci"):
        gateway.http.headers["x-api-key"] = key
        gateway.post(stream=True)
    text = gateway.http.get("/metrics").text

    def value(name, **labels):
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        wanted = f"turnkeep_gateway_{name}", {"model": "scripted", **labels}
        return sum(s.value for s in samples if (s.name, s.labels) == wanted)

    assert value("requests_total", key="ann", status="200") == 1
    assert [value("tokens_total", key="ann", type=kind) for kind in ("input", "output")] == [9, 2]
    assert value("time_to_first_token_seconds_count", key="ann") == 1
    assert [value("errors_total", key=key, type="api_error") for key in ("ann", "ci")] == [0, 1]
    assert "key-of" not in text


def test_invented_model_names_do_not_grow_the_metrics_without_end():
    metrics = Metrics()

    for number in range(1000):
        metrics.count({"model": f"m{number}", "status": 200}, None)

    assert metrics.render().count(b"requests_total{") == 201
