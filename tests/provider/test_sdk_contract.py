"""We send ready bytes through the SDK's `post`. That must be what `messages.create` would send."""

import asyncio
import gzip
import subprocess
import sys
from dataclasses import replace

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_weather

from anthropic_plugins.transport.pool import _WithoutCookies
from anthropic_plugins.transport.reading import Reading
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


@pytest.mark.parametrize("by_proxy", [False, True])
async def test_neither_of_the_sdks_jars_keeps_a_cookie(endpoint, by_proxy):
    """By a host's name, since aiohttp takes no cookie from an address anyway."""
    url = endpoint.url.replace("127.0.0.1", "localhost")
    answer = Raw({}, headers={"set-cookie": "tenant=first"})
    endpoint.routes = dict.fromkeys(["/", f"{url}/"], lambda _: answer)

    async with _WithoutCookies(proxy=endpoint.url if by_proxy else None) as http:
        statuses = [(await http.get(f"{url}/a")).status_code for _ in range(2)]

    assert statuses == [200, 200]
    assert [each.headers.get("cookie") for each in endpoint.other_requests] == [None, None]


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


@given(st.lists(st.lists(st.sampled_from([b"\r", b"\n", b"a", b"\xc3", b"\x0c"]), min_size=1)))
def test_line_ending_that_is_split_between_reads_ends_one_line(pieces):
    chunks = [*map(b"".join, pieces), b"end\n"]
    reading = Reading(None, None)

    lines = [line for chunk in chunks for line in reading.lines(chunk)]

    assert lines == b"".join(chunks).splitlines()


def test_sdk_is_not_imported_before_the_first_request():
    program = "import sys, turnkeep; turnkeep.Agent().session(); print('anthropic' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
