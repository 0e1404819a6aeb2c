import asyncio
from email import message_from_bytes, policy
from urllib.parse import parse_qs, urlsplit

import anthropic
import pytest
from support import flat

from turnkeep import ConfigError, ProtocolError, ProviderError
from turnkeep.testing import Raw

PDF = b"%PDF-1.4\r\n\x00\xff binary"


class FilesApi:
    """The routes as the SDK's types describe them, with two files to a page."""

    def __init__(self, endpoint):
        self.files, self.data, self.uploads = {}, {}, 0
        endpoint.routes |= {"/v1/files": self.collection, "/v1/files/": self.member}

    def collection(self, request):
        if request.method == "GET":
            start = int(parse_qs(urlsplit(request.path).query).get("page", ["0"])[0])
            more = str(start + 2) if start + 2 < len(self.files) else None
            return Raw({"data": list(self.files.values())[start : start + 2], "next_page": more})
        part = form_part(request)
        self.uploads += 1
        file_id = f"file_{self.uploads}"
        self.data[file_id] = part.get_payload(decode=True)
        self.files[file_id] = {
            "type": "file",
            "id": file_id,
            "filename": part.get_filename(),
            "mime_type": part.get_content_type(),
            "size_bytes": len(self.data[file_id]),
            "created_at": "2027-01-01T00:00:00Z",
        }
        return Raw(self.files[file_id])

    def member(self, request):
        file_id, _, rest = request.path.removeprefix("/v1/files/").partition("/")
        if file_id not in self.files:
            return Raw.error(404, "not_found_error", "File not found")
        if request.method == "DELETE":
            return Raw({"type": "file_deleted", "id": self.files.pop(file_id)["id"]})
        return Raw(self.data[file_id] if rest == "content" else self.files[file_id])


def form_part(request):
    head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
    [part] = message_from_bytes(head + request.data, policy=policy.HTTP).iter_parts()
    return part


@pytest.fixture
def api(endpoint):
    return FilesApi(endpoint)


def test_upload_arrives_whole_and_is_attached_by_id(api, endpoint, make_agent, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(PDF)
    endpoint.reply("Read.")
    agent = make_agent()

    file = agent.files.upload(path)
    agent.session().send("Summarize", attachments=[file])

    assert (file.name, file.media_type, api.data[file.id]) == ("report.pdf", "application/pdf", PDF)
    [document] = [block for _, block in flat(endpoint.bodies[0]) if block["type"] == "document"]
    assert document["source"] == {"type": "file", "file_id": file.id}


async def test_upload_equals_that_of_the_sdks_own_operation(api, endpoint, make_agent):
    await make_agent().files.aupload(PDF, name="a.pdf")
    key = endpoint.config["api_key"]
    async with anthropic.AsyncAnthropic(base_url=endpoint.url, api_key=key) as client:
        await client.files.upload(file=("a.pdf", PDF, "application/pdf"))

    ours, theirs = (
        (each.method, each.path, each.headers["authorization"], form_part(each).as_bytes())
        for each in endpoint.other_requests
    )
    assert ours == theirs


async def test_same_content_is_sent_once_by_any_name_task_or_process(api, make_agent):
    files = make_agent().files

    first = await asyncio.gather(*(files.aupload(PDF) for _ in range(5)))
    later = await make_agent().files.aupload(PDF, name="copy.pdf")

    assert {file.id for file in [*first, later]} == {"file_1"}
    assert (later.name, api.uploads) == ("copy.pdf", 1)


def test_another_key_does_not_get_this_keys_file(api, make_agent):
    assert make_agent().files.upload(PDF) != make_agent(api_key="sk-other").files.upload(PDF)


def test_file_that_is_gone_or_about_to_expire_is_sent_again(api, make_agent):
    files = make_agent().files
    files.delete(files.upload(PDF))
    assert files.upload(PDF).id == "file_2"

    api.files["file_2"]["expires_at"] = "2020-01-01T00:00:00Z"
    assert files.upload(PDF).id == "file_3"


@pytest.mark.parametrize(
    ("data", "name", "media_type", "sent_name"),
    [
        (b"\x89PNG\r\n\x1a\n...", "photo.jpg", "image/png", "photo.jpg"),
        (b"a,b\n1,2\n", "table.csv", "text/plain", "table.csv"),
        (b"notes", 'a/"b"\r\nc: d', "text/plain", "a__b___c_ d"),
        (b"\x1f\x8b\x08", "table.csv.gz", "application/octet-stream", "table.csv.gz"),
        ("notes".encode("utf-16"), "notes.txt", "application/octet-stream", "notes.txt"),
        (b"\x00\x01", None, "application/octet-stream", "upload.bin"),
    ],
)
def test_type_follows_the_content_and_the_name_stays_a_name(
    api, make_agent, data, name, media_type, sent_name
):
    stored = api.files[make_agent().files.upload(data, name=name).id]

    assert (stored["mime_type"], stored["filename"]) == (media_type, sent_name)


def test_upload_of_an_image_type_that_no_model_sees_goes_to_code_execution(
    api, endpoint, make_agent
):
    agent = make_agent()
    drawing = agent.files.upload(b"<svg/>", name="logo.svg")
    endpoint.reply("Ok")

    agent.session().send("Look", attachments=[drawing])

    assert flat(endpoint.bodies[0])[0][1] == {"type": "container_upload", "file_id": drawing.id}


def test_list_has_every_page(api, make_agent):
    files = make_agent().files
    for number in range(5):
        files.upload(b"x" * (number + 1))

    assert [each["size"] for each in files.list()] == [1, 2, 3, 4, 5]


def test_download_is_byte_for_byte_even_past_the_limit_of_an_event(api, make_agent):
    data = bytes(range(256)) * 4 + b"x" * 33 * 1024 * 1024
    api.files["file_made"], api.data["file_made"] = {}, data

    assert make_agent().files.download("file_made") == data


@pytest.mark.parametrize("file_id", ["../messages/batches", "a?b", "", "a\n", None])
def test_id_that_a_model_wrote_cannot_name_another_route(api, endpoint, make_agent, file_id):
    for operation in (make_agent().files.download, make_agent().files.delete):
        with pytest.raises(ConfigError, match="no id"):
            operation(file_id)
    assert endpoint.other_requests == []


def test_passing_failure_is_retried_and_a_lasting_one_named(api, endpoint, make_agent):
    failures = [Raw.error(529, "overloaded_error", "Busy", {"retry-after": "0"})]
    endpoint.routes["/v1/files"] = lambda r: failures.pop() if failures else api.collection(r)
    files = make_agent().files

    assert api.data[files.upload(PDF).id] == PDF
    with pytest.raises(ProviderError, match="File not found") as caught:
        files.delete("file_9")
    assert caught.value.category == "not_found"


def test_answer_of_another_shape_is_a_protocol_error(endpoint, make_agent):
    endpoint.routes["/v1/files"] = lambda _: Raw({"object": "file"})

    with pytest.raises(ProtocolError):
        make_agent().files.upload(PDF)


@pytest.mark.parametrize(
    ("settings", "source", "words"),
    [
        ({}, "report.pdf", "write Path"),
        ({}, b"", "empty"),
        ({"profile": "ollama"}, PDF, "no files"),
    ],
)
def test_what_cannot_be_uploaded_is_refused_first(endpoint, make_agent, settings, source, words):
    with pytest.raises(ConfigError, match=words):
        make_agent(**settings).files.upload(source)
    assert endpoint.other_requests == []
