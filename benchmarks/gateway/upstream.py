"""The scripted chat-completions server of the gateway's benchmark.

The last message holds `chunks=N gap=SECONDS`. It prints its URL, and ends when its input closes.
"""

import asyncio
import json
import re
import sys

from aiohttp import web

WORDS = ("alpha ", "beta ")  # LiteLLM ends a stream that repeats one chunk.
PLAN = re.compile(rb"chunks=(\d+) gap=([\d.]+)")
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "scripted"}


def frame(choices, **fields):
    chunk = {**HEAD, "object": "chat.completion.chunk", "choices": choices, **fields}
    return b"data: %b\n\n" % json.dumps(chunk).encode()


TEXTS = [frame([{"index": 0, "delta": {"content": w}, "finish_reason": None}]) for w in WORDS]
STOP = frame([{"index": 0, "delta": {}, "finish_reason": "stop"}])


def reply_text(count):
    return "".join(WORDS[n % 2] for n in range(count))


async def complete(request):
    body = await request.read()
    count, gap = PLAN.search(body).groups()
    count, gap = int(count), float(gap)
    usage = {"prompt_tokens": 10, "completion_tokens": count, "total_tokens": 10 + count}
    if not json.loads(body).get("stream"):
        message = {"role": "assistant", "content": reply_text(count)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        whole = {**HEAD, "object": "chat.completion", "choices": [choice], "usage": usage}
        return web.json_response(whole)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for n in range(count):
        await response.write(TEXTS[n % 2])
        await asyncio.sleep(gap)
    await response.write_eof(STOP + frame([], usage=usage) + b"data: [DONE]\n\n")
    return response


async def main():
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
