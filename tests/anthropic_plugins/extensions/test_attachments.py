import base64
import io
import json
import random
import struct
from pathlib import Path

import pytest
from support import flat, needs_recordings, recorded_exchanges, results_in, types_in, within_rounds

from turnkeep import Attachment, ConfigError, ProviderError, Tool
from turnkeep.testing import Raw, Script, ScriptedEndpoint, thinking, tool_use

Image = pytest.importorskip("PIL.Image", reason="needs the `images` extra")
PDF = b"%PDF-1.4\n%%EOF\n"


def png(side=8, noisy=False):
    pixels = random.Random(side).randbytes(side * side * 3) if noisy else bytes(side * side * 3)
    Image.frombytes("RGB", (side, side), pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def data_of(block):
    return base64.b64decode(block["source"]["data"])


def sent_blocks(endpoint):
    return [block for _, block in flat(endpoint.bodies[-1])]


def test_each_kind_of_attachment_becomes_its_block_whatever_its_name_says(
    endpoint, session, tmp_path
):
    files = {"photo.jpg": png(), "paper.pdf": PDF, "notes.txt": b"\xef\xbb\xbfone\r\ntwo"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    urls = ["https://example.com/a.png", "https://example.com/b.PDF?x=1"]
    endpoint.reply("Ok")

    session.send("Look", attachments=[*(tmp_path / name for name in files), *urls])

    image, paper, notes, *linked, words = sent_blocks(endpoint)
    assert (image["source"]["media_type"], data_of(image)) == ("image/png", png())
    assert (paper["title"], data_of(paper), notes["source"]["data"]) == (
        "paper.pdf",
        PDF,
        "one\ntwo",
    )
    assert [(b["type"], b["source"]["url"]) for b in linked] == [
        ("image", urls[0]),
        ("document", urls[1]),
    ]
    assert words["text"] == "Look"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("notes.txt", "never taken"),
        ("file:///etc/hosts", "never taken"),
        (b"", "empty"),
        (b"\r\n", "empty"),
        (b"\0\1", "Convert"),
        (png()[:40], "damaged"),
    ],
)
def test_unusable_attachment_is_refused_before_anything_is_stored(session, given, words):
    with pytest.raises(ConfigError, match=words):
        session.send("Look", attachments=[given])

    assert session.all_messages() == []


def test_image_that_is_too_large_only_once_encoded_is_shrunk_before_it_is_stored(
    endpoint, make_session
):
    large = png(1700, noisy=True)
    assert len(large) < 10 * 2**20 < len(large) * 4 / 3
    block = {
        "type": "image",
        "source": {
            "type": "base64",
            "media_type": "image/png",
            "data": base64.b64encode(large).decode(),
        },
    }
    session = make_session(tools=[Tool(lambda: [block], name="shoot")])
    endpoint.reply(tool_use("shoot")).reply("Ok")

    session.send("Go")

    sent, note = results_in(endpoint.bodies[-1])[0]["content"]
    assert len(sent["source"]["data"]) < 10 * 2**20
    assert note["text"] == "[The image was compressed to fit the API's limits.]"
    assert session.native_messages[2]["content"][0]["content"] == [sent, note]


def test_wide_screenshot_is_shrunk_at_once_so_that_later_images_cannot_void_it(endpoint, session):
    endpoint.reply("Ok")

    session.send("Look", attachments=[png(2400)])

    assert Image.open(io.BytesIO(data_of(sent_blocks(endpoint)[0]))).size == (2000, 2000)


def shrunk(endpoint, session, image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    endpoint.reply("Ok")
    session.send("Look", attachments=[file.getvalue()])
    return Image.open(io.BytesIO(data_of(sent_blocks(endpoint)[0])))


@pytest.mark.parametrize("mode", ["1", "P"])
def test_shrinking_a_scan_or_a_palette_image_keeps_its_thin_lines(endpoint, session, mode):
    page = Image.new("L", (4000, 8), "white")
    page.paste(0, (800, 0, 801, 8))

    darkest, _ = shrunk(endpoint, session, page.convert(mode)).convert("L").getextrema()

    assert darkest < 200


@pytest.mark.parametrize("width", [3000, 9000])
def test_shrinking_a_16_bit_image_does_not_turn_it_white(endpoint, session, width):
    grey = Image.new("I;16", (width, 20), 100 * 256)

    assert shrunk(endpoint, session, grey).convert("L").getextrema() == (100, 100)


def test_photo_with_a_malformed_tag_is_still_turned_upright(endpoint, session):
    orientation, text_for_a_number = (274, 3, 1, b"\6\0\0\0"), (296, 2, 4, b"abc\0")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, text_for_a_number))
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)

    sent = shrunk(endpoint, session, Image.new("RGB", (4000, 16)), "JPEG", exif=exif)

    assert sent.size == (8, 2000)


def test_tool_may_return_an_attachment_and_a_path_is_only_text(endpoint, make_session, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(png())
    tools = [
        Tool(lambda: ["Chart:", Attachment(data=png())], name="plot"),
        Tool(lambda: secret, name="name"),
    ]
    endpoint.reply(tool_use("plot"), tool_use("name")).reply("Ok")

    make_session(tools=tools).send("Go")

    plot, name = results_in(endpoint.bodies[-1])
    assert [block["type"] for block in plot["content"]] == ["text", "image"]
    assert json.loads(name["content"]) == str(secret)


def test_attachment_from_a_tool_keeps_its_name(endpoint, make_session):
    session = make_session(tools=[Tool(lambda: Attachment("chart.png", png()), name="plot")])
    endpoint.reply(tool_use("plot")).reply("Ok")

    session.send("Go")

    assert [asset["name"] for asset in session.assets.list()] == ["chart.png"]


def test_image_that_the_endpoint_rejects_later_is_left_out_with_a_notice(endpoint, session):
    refusal = Raw.error(
        400, "invalid_request_error", "messages.0.content.0.image: dimensions exceed max"
    )
    endpoint.reply(thinking("Hm"), "Seen")
    endpoint.responder = lambda request: (
        refusal if "image" in types_in(request.body) else Script(["Ok"])
    )
    session.send("Look", attachments=[png()])

    events = list(within_rounds(session.stream("More")))
    session.send("Again")

    assert (events[0].kind, events[-1].reply.text, len(endpoint.requests)) == ("recovery", "Ok", 4)
    assert session.native_messages[0]["content"][0]["type"] == "image"


def test_image_that_one_endpoint_rejected_does_not_jam_the_session_at_the_next(endpoint, session):
    refusal = Raw.error(400, "invalid_request_error", "Could not process image")
    endpoint.reply("Seen").play(refusal).reply("Ok")
    session.send("Look", attachments=[png()])
    session.send("More")

    with ScriptedEndpoint() as other:
        other.responder = lambda sent: refusal if "image" in types_in(sent.body) else Script(["Ok"])
        elsewhere = other.config | {"profile": "generic", "capabilities": {"images": True}}

        assert session.send("Again", **elsewhere).text == "Ok"


def test_removal_of_one_image_does_not_break_the_recovery_from_another(endpoint, session):
    endpoint.reply("Seen").fail(400, "invalid_request_error", "Bad image").reply("Ok")
    session.send("Look", attachments=[png(8), png(9)])
    session.assets.remove(session.assets.list()[0]["id"])

    assert session.send("More").text == "Ok"
    assert "image" not in types_in(endpoint.bodies[-1])


def test_image_that_is_rejected_at_once_is_the_callers_error(endpoint, session):
    endpoint.fail(400, "invalid_request_error", "Could not process image")

    with pytest.raises(ProviderError):
        session.send("Look", attachments=[png()])

    assert (session.messages, len(endpoint.requests)) == ([], 1)


def test_endpoint_without_images_refuses_new_ones_and_takes_a_session_that_holds_some(
    endpoint, session
):
    endpoint.reply("Seen").reply("Ok")
    session.send("Look", attachments=[png()])

    with pytest.raises(ConfigError, match="not known to take images"):
        session.send("Look", attachments=[png()], profile="ollama")
    session.send("Read", attachments=[b"plain notes"], profile="ollama")

    assert set(types_in(endpoint.bodies[-1])) == {"text"}
    assert b"plain notes" in endpoint.requests[-1].data


def test_assets_are_listed_once_saved_and_removed_from_what_is_sent(
    endpoint, make_session, tmp_path
):
    endpoint.responder = lambda _: Script([thinking("Hm"), "Ok"])
    for _ in range(2):
        make_session().send("Look", attachments=[png()])
    session = make_session()

    [asset] = session.assets.list()
    session.assets.save(asset["id"], tmp_path / "copy.png")
    session.assets.remove(asset["id"])
    session.send("Without it")

    assert ((tmp_path / "copy.png").read_bytes(), asset["size"]) == (png(), len(png()))
    assert "image" not in types_in(endpoint.bodies[-1])
    assert session.assets.list()[0]["removed"]
    session.send("With it again", attachments=[png()])
    assert types_in(endpoint.bodies[-1]).count("image") == 1


@needs_recordings
def test_recorded_citations_reach_the_reply_from_a_request_of_the_recorded_shape(endpoint, session):
    recorded = next(each for name, each in recorded_exchanges() if "cites_pdf_documents" in name)
    document = recorded["request"]["body"]["messages"][0]["content"][1]
    endpoint.play(Raw(recorded["response"]["body"]))

    reply = session.send(
        "?", attachments=[Attachment("sample.pdf", data_of(document))], anthropic_citations=True
    )

    assert sent_blocks(endpoint)[0] == document
    first = reply.citations[0]
    assert (first["title"], first["start_page_number"]) == ("sample.pdf", 1)
    assert reply.text[: first["end"]].endswith('"Sample PDF"')


@pytest.mark.parametrize(
    "given",
    [
        Attachment("a.txt", "text, not bytes"),
        Attachment(url="file:///etc/hosts"),
        Attachment(),
        Attachment("a.txt", b"both", "https://example.com/a.txt"),
        Attachment(5, b"words"),
        Path("nul\0.txt"),
    ],
)
def test_malformed_attachment_is_a_config_error_before_any_request(endpoint, session, given):
    with pytest.raises(ConfigError):
        session.send("Read", attachments=[given])

    assert (endpoint.requests, session.messages) == ([], [])


def test_half_a_surrogate_pair_in_a_name_is_replaced(endpoint, session):
    endpoint.reply("Ok")

    session.send("Read", attachments=[Attachment("a\udcff.txt", b"words")])

    assert session.assets.list()[0]["name"] == "a\ufffd.txt"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it_is_sent_as_the_clean_file_is_and_without_the_key(
    endpoint, make_session, encoding
):
    key = "sk-fake-0123456789"
    data = f"José;Zürich\r\nkey;{key}\r\n".encode(encoding)
    session = make_session(api_key=key, tools=[Tool(lambda: Attachment("b.csv", data), name="get")])
    endpoint.reply(tool_use("get")).reply("Ok")

    session.send("Read", attachments=[Attachment("a.csv", data)])

    attached, [returned] = sent_blocks(endpoint)[0], results_in(endpoint.bodies[-1])[0]["content"]
    assert attached["source"] == returned["source"]
    assert attached["source"]["data"] == "José;Zürich\nkey;[redacted]\n"


def test_model_is_told_of_a_shrunk_image_in_words_that_are_not_the_users(endpoint, session):
    Image.new("RGB", (4000, 100)).save(file := io.BytesIO(), "PNG")
    endpoint.reply("Ok")

    session.send("Look", attachments=[Attachment("wide.png", file.getvalue()), png()])

    assert types_in(endpoint.bodies[0]) == ["image", "text", "image", "text"]
    assert "wide.png was shrunk from 4000x100 to 2000x50" in sent_blocks(endpoint)[1]["text"]
    assert session.messages[0]["content"] == "Look"
    assert [asset["name"] for asset in session.assets.list()] == ["wide.png", None]


def test_model_is_told_that_it_sees_one_frame_of_an_animation(endpoint, session):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[second])
    endpoint.reply("Ok")

    session.send("Look", attachments=[file.getvalue()])

    assert "only its first frame" in sent_blocks(endpoint)[1]["text"]
