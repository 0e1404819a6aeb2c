"""We send ready bytes through the SDK's `post`. That must be what `messages.create` would send."""

import asyncio
import gzip
import re
import subprocess
import sys
from dataclasses import replace

import anthropic
import pytest
from support import ROOT, get_weather

from turnkeep.testing import Raw, Script, stream_events


def compared(request):
    own = ("x-stainless-", "content-length")  # The SDK's telemetry, and JSON spacing.
    headers = {name: value for name, value in request.headers.items() if not name.startswith(own)}
    return request.method, request.path, headers, request.body


@pytest.mark.parametrize("betas", [[], ["first-2026-01-01", "second-2026-01-01"]])
async def test_request_equals_that_of_the_sdks_own_operation(
    endpoint, make_session, streaming, betas
):
    endpoint.reply("Ours").reply("The SDK's")
    await make_session(
        system="Be brief.", tools=[get_weather], streaming=streaming, betas=betas
    ).asend("Hi")

    async with anthropic.AsyncAnthropic(
        base_url=endpoint.url,
        api_key=endpoint.config["api_key"],
        timeout=60,
        http_client=anthropic.DefaultAioHttpClient(),
    ) as client:
        messages, options = (
            (client.beta.messages, {"betas": betas}) if betas else (client.messages, {})
        )
        await messages.with_raw_response.create(**endpoint.bodies[0], **options)

    assert compared(endpoint.requests[0]) == compared(endpoint.requests[1])


@pytest.mark.parametrize("is_packed", [False, True])
async def test_burst_of_deltas_lets_other_tasks_run(endpoint, session, is_packed):
    script = Script(["x" * 2000], delta_size=1)
    raw = Raw.events(list(stream_events(script.message(endpoint.model), script.cut)))
    packed = replace(raw, body=gzip.compress(raw.body), headers={"content-encoding": "gzip"})
    endpoint.play(packed if is_packed else raw)
    stream, read, stretches = session.astream("Hi"), [], []

    async def read_all():
        async for event in stream:
            read.append(event)

    reader = asyncio.create_task(read_all())
    while not reader.done():
        before = len(read)
        await asyncio.sleep(0)
        stretches.append(len(read) - before)

    assert sum(stretches) > 2000
    assert max(stretches) < 200


def test_no_private_name_of_a_dependency_is_imported():
    pattern = re.compile(r"^\s*(from|import) (\w+\.)+_[a-z]|^\s*from \S+ import .*\b_[a-z]", re.M)
    files = (ROOT / "src" / "anthropic_plugins").rglob("*.py")

    assert [file.name for file in files if pattern.search(file.read_text("utf-8"))] == []


def test_sdk_is_not_imported_before_the_first_request():
    program = "import sys, turnkeep; turnkeep.Agent().session(); print('anthropic' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
