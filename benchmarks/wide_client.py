"""One job of wide.py through one interface: wide_client.py WAY FOLDER SETTINGS SESSION...

It runs the job once in each session, and prints the least CPU and the first peak of memory.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from measure import peak_bytes

STORE, TOOLS, MCP = "sessions.db", Path("tools.py"), Path("mcp.json")


def command_line(session, prompt, images, settings):
    flags = ["--store", STORE, "--session", session, "--tools", TOOLS, "--allow", "*"]
    flags += [f"--set={key}={value}" for key, value in settings.items()]
    flags += [f"--attach={image}" for image in images] + [f"--mcp={MCP}"] * MCP.exists()
    command = [sys.executable, "-m", "turnkeep", "ask", *flags]
    done = subprocess.run(command, input=prompt, capture_output=True, encoding="utf-8")
    return done.stdout.strip() if done.returncode == 0 else sys.exit(done.stderr[-2000:])


def _toolset():
    from turnkeep.toolsets import McpTools

    return McpTools(MCP, approval=False) if MCP.exists() else nullcontext()


def _agent(mcp, settings):
    from turnkeep import Agent
    from turnkeep.cli.tool_files import load_tools

    return Agent(store=STORE, tools=[*load_tools(TOOLS), *(mcp.tools if mcp else ())], **settings)


def sync(session, prompt, images, settings):
    with _toolset() as mcp, _agent(mcp, settings) as agent:
        for event in agent.session(session).stream(prompt, attachments=images):
            last = event
    return last.reply.text


async def _async(session, prompt, images, settings):
    async with _toolset() as mcp, _agent(mcp, settings) as agent:
        async for event in (await agent.asession(session)).astream(prompt, attachments=images):
            last = event
    return last.reply.text


WAYS = {"sync": sync, "async": lambda *job: asyncio.run(_async(*job)), "cli": command_line}


def main(way, folder, settings, *sessions):
    os.chdir(folder)
    prompt, answer = (Path(name).read_text("utf-8") for name in ("prompt.txt", "answer.txt"))
    job = prompt, sorted(Path().glob("*.jpg")), json.loads(settings)
    clock = (lambda: sum(os.times()[2:4])) if way == "cli" else time.process_time
    seconds, peaks = [], []
    for session in sessions:
        before = clock()
        if WAYS[way](session, *job) != answer:
            sys.exit("The answer is wrong.")
        seconds.append(clock() - before)
        peaks.append(peak_bytes(children=way == "cli"))
    print(json.dumps([min(seconds), peaks[0]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
