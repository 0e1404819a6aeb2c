import asyncio
from contextlib import asynccontextmanager, closing

import pytest
from textual import events
from textual.strip import Strip

from turnkeep.app import approvals
from turnkeep.app.chat_app import ChatApp
from turnkeep.toolsets import Permissions, Workspace


class User:
    """Someone at the keyboard, who knows only what is on the screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        """Each widget in view, painted over those before it."""
        width, height = self.app.size
        rows = [Strip.blank(width) for _ in range(height)]
        for widget in (each for screen in self.app.screen_stack for each in screen.query("*")):
            if (region := widget.region) and widget.visible:
                for y, line in enumerate(widget.render_lines(region.reset_offset), region.y):
                    if 0 <= y < height:
                        left, right = rows[y].crop(0, region.x), rows[y].crop(region.right)
                        rows[y] = Strip.join([left, line, right])
        return "\n".join(row.text for row in rows)

    async def until(self, condition):
        try:
            async with asyncio.timeout(60):
                while not condition():
                    await asyncio.sleep(0.02)
        except TimeoutError:
            pytest.fail(f"It never happened. The screen:\n{self.screen}")

    async def sees(self, *words):
        await self.until(lambda: all(each in self.screen for each in words))

    async def no_longer_sees(self, words):
        await self.until(lambda: words not in self.screen)

    async def press(self, *keys):
        for key in keys:
            await self.type([key])

    async def type(self, keys):
        """All at once, as a fast typist's keys arrive."""
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.pilot.pause(0)
        await self.pilot.pause(0)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause(0.01)

    async def send(self, text):
        await self.type([*text, "enter"])

    async def ask(self, text, answer):
        await self.send(text)
        await self.sees(answer)
        await self.app.turns.idle.wait()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "project").mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def chat(make_agent, folder, monkeypatch):
    monkeypatch.setattr(approvals, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(approvals, "DEAF_SECONDS", 0)

    @asynccontextmanager
    async def start(agent=None, session="test", size=(80, 24), **options):
        agent = agent or make_agent()
        options.setdefault("permissions", Permissions())
        app = ChatApp(agent, agent.session(session), **options)
        async with agent, app.run_test(size=size, notifications=True) as pilot:
            await app.opened.wait()
            yield User(pilot)

    return start


@pytest.fixture
def work(chat, make_agent, folder):
    @asynccontextmanager
    async def start(tools=(), size=(80, 24), mcp=None, **rules):
        workspace = Workspace(folder, permissions=Permissions.of_user(folder, **rules))
        agent = workspace.equip(make_agent(tools=tools))
        options = {"workspace": workspace, "permissions": workspace.permissions, "mcp": mcp}
        with closing(workspace):
            async with chat(agent, size=size, **options) as user:
                yield user

    return start
