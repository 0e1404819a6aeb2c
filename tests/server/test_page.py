"""examples/web in a real browser. With TURNKEEP_TEST_SCREENSHOTS, that folder gets pictures."""

import os
import runpy

import pytest
from starlette.staticfiles import StaticFiles
from support import ROOT, live_setting

from turnkeep.testing import thinking, tool_use

EXAMPLE = ROOT / "examples" / "web"
ANSWER = """Your table at **Central** is booked.

| When | Guests |
|---|---|
| Tonight | 2 |

```sh
echo enjoy
```
"""


@pytest.fixture(scope="module")
def browser(js):
    path = live_setting("TURNKEEP_TEST_CHROMIUM", "Chromium, and npm run build in examples/web")
    js("browser = await chromium(path)", path=path)
    yield
    js("await browser.close()")


@pytest.fixture
def serve_example(serve):
    example = runpy.run_path(str(EXAMPLE / "agent.py"))
    files = StaticFiles(directory=EXAMPLE / "dist", html=True)
    return lambda **options: serve(
        {"tools": example["agent"].tools}, files, authenticate=example["authenticate"], **options
    )


@pytest.fixture
def site(browser, js, serve_example):
    site = serve_example()
    js(
        """page = await browser.newPage({viewport: {width: 1000, height: 760}});
        page.setDefaultTimeout(60_000);
        problems = [];
        page.on('pageerror', (error) => problems.push(error.message));
        page.on('request', (r) => r.url().startsWith(url) || problems.push(r.url()));
        button = (name) => page.getByRole('button', {name, exact: true});
        see = (text) => page.getByText(text).waitFor();
        say = async (text) => {
            await page.getByLabel('Message').fill(text);
            await button('Send').click();
        };
        answer = async () => {
            await button('Regenerate').waitFor();
            return page.locator('article.assistant').last().innerText();
        };
        picture = (name) => folder && page.screenshot({path: `${folder}/${name}.png`});
        await page.goto(url);
        await see('What can I do for you?')""",
        url=site.url,
        folder=os.environ.get("TURNKEEP_TEST_SCREENSHOTS"),
    )
    yield site
    assert js("await page.close(); return problems") == []


def test_an_approval_card_outlives_a_reload_and_the_answer_is_markdown(site, endpoint, js):
    call = tool_use("book_table", {"restaurant": "Central", "guests": 2})
    endpoint.reply(thinking("They want a table."), "I will book it.", call).reply(ANSWER)

    js(
        """await picture('empty');
        await button('Book a table for 2 at Central.').click();
        await button('Allow').waitFor();
        await page.reload();
        await answer();
        await picture('approval');
        await button('Allow').click();
        await see('echo enjoy')"""
    )

    assert "Booked a table for 2 at Central." in js("return answer()")
    assert js("return page.locator('strong, td').allInnerTexts()") == ["Central", "Tonight", "2"]
    js(
        """await picture('answer');
        await page.emulateMedia({colorScheme: 'dark'});
        await page.setViewportSize({width: 390, height: 760});
        await picture('phone')"""
    )


def test_a_reload_rejoins_in_mid_answer_and_stop_ends_the_turn(site, endpoint, js):
    endpoint.reply("Once upon a time", fault="stall", at="content_block_stop").reply("The end.")

    stopped = js(
        """await page.locator('input').setInputFiles(
            {name: 'notes.txt', mimeType: 'text/plain', buffer: Buffer.from('About owls.')});
        await say('Tell a story');
        await see('Once upon a time');
        await page.reload();
        await see('Once upon a time');
        await see('notes.txt');
        await picture('streaming');
        await button('Stop').click();
        return answer()"""
    )

    assert stopped == "Once upon a time"
    assert [each["status"] for each in site.agent.sessions.list()] == ["stopped"]
    assert js("await button('Regenerate').click(); await see('The end.'); return answer()") == (
        "The end."
    )
    assert "About owls." in str(endpoint.bodies[1])


def test_a_deploy_in_mid_answer_leaves_only_the_new_answer(site, serve_example, endpoint, js):
    endpoint.reply("Void words", fault="stall", at="content_block_stop").reply("Sound words.")
    js("await say('Go'); await see('Void words')")

    site.stop()
    serve_example(port=site.base_url.port)

    assert js("await see('Sound words.'); return answer()") == "Sound words."


def test_a_notice_shows_while_there_is_no_answer_yet(site, endpoint, js):
    endpoint.fail(529, "overloaded_error", "Busy", retry_after="30")

    js("await say('Go'); await see('is made again'); await button('Stop').click()")
    js("await button('Regenerate').waitFor()")

    assert js("return page.getByText('is made again').count()") == 0


def test_the_models_words_stay_text_and_a_failure_is_shown(site, endpoint, js):
    markup = "<img src=x onerror=\"document.title='run'\"> <script>document.title='run'</script>"
    endpoint.fail(400, "invalid_request_error", "<b>Not like that</b>")
    endpoint.reply(tool_use("get_weather", {"city": markup}))
    endpoint.reply(f"{markup}\n\n[link](javascript:void(0)) ![picture]({endpoint.url}/a.png)")

    text = js(
        """await say('Go');
        await see('<b>Not like that</b>');
        await picture('failure');
        await button('Try again').click();
        await see('picture');
        return answer()"""
    )

    assert text.count(markup) == 3
    assert js("return page.locator('main :is(img, script, b, [href^=java])').count()") == 0
    assert js("return page.title()") == "turnkeep"
