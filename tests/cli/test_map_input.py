import json

import pytest

from turnkeep.testing import Script

TABLE = 'Name,Home Town\nJosé,"Zürich, CH"\nAnn,"Two\nlines"\n'
FILLED = [
    ("José of Zürich, CH", ["José", "Zürich, CH"]),
    ("Ann of Two\nlines", ["Ann", "Two\nlines"]),
]


@pytest.fixture
def run(cli, endpoint, tmp_path):
    """Maps the text as a file of that name, or piped. The model repeats each prompt."""
    endpoint.responder = lambda sent: Script([sent.body["messages"][0]["content"][-1]["text"]])
    flags = "--base-url", endpoint.url, "--model", endpoint.model, "--profile", "anthropic"
    (folder := tmp_path / "in").mkdir()

    def run(name, text, *arguments):
        data = text if isinstance(text, bytes) else text.encode()
        if name != "-":
            (name := folder / name).write_bytes(data)
        result = cli("map", *flags, "-n", 1, name, *arguments, stdin=data)
        result.lines = [*map(json.loads, result.stdout.splitlines())]
        result.answers = [line.get("text") for line in result.lines]
        return result

    return run


@pytest.mark.parametrize("name", ["people.CSV", "-"])
@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("cp1252"),
        'Name\tHome Town\nJosé\tZürich, CH\nAnn\t"Two\nlines"'.encode("utf-16"),
        'Name;Home Town\rJosé;Zürich, CH\rAnn;"Two\nlines"\r',
        'sep=:\nName:Home Town\nJosé:Zürich, CH\nAnn:"Two\nlines"\n',
        "Name\nPeople, by town\n\n" + TABLE,
        ' NAME , home_town ,\n,,\nJosé , "Zürich, CH",\n\nAnn,"Two\nlines",\n,,\n',
        TABLE.replace("Ann", "Name,Home Town\nAnn"),
    ],
    ids=["clean", "Excel", "Unicode text", "semicolons", "sep", "title", "typed", "joined"],
)
def test_table_as_people_save_it_fills_the_template_and_comes_back(run, name, saved):
    result = run(name, saved, "--template", "{name} of {Home Town}")

    assert [(line["text"], [*line["fields"].values()]) for line in result.lines] == FILLED
    assert [line["key"] for line in result.lines] == [1, 2]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        (
            "a.txt",
            'One, two\n\n"Three" he said\r\n[4] \f5',
            ["One, two", '"Three" he said', "[4] \f5"],
        ),
        ("-", "quick\nprompt\n42", ["quick", "prompt", "42"]),
        ("-", "[draft] one\n{name} two", ["[draft] one", "{name} two"]),
        ("a.csv", 'Prompt\nOne, two\n"Three; ""3"""', ["One, two", 'Three; "3"']),
        ("-", "id;prompt\n7;One, two", ["One, two"]),
        ("a.json", '[\n  "One",\n  {"Prompt": "Two"}\n]', ["One", "Two"]),
        ("a.jsonl", '{"prompt": "One", "score": NaN}', ["One"]),
        ("a.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_form_gives_its_prompts_as_written(run, name, text, prompts):
    assert run(name, text).answers == prompts


def test_own_fields_come_back_and_none_displaces_the_result(run):
    own = {"text": "mine", "error": None, "tags": [1]}

    [line] = run("-", json.dumps({"key": "a", "prompt": "Hi", **own})).lines

    assert (line["key"], line["text"], line["fields"], "error" in line) == ("a", "Hi", own, False)


def test_template_leaves_json_alone_and_never_fills_a_value(run):
    template = '{a.b} {n} {{n}} {"x": {"y": {}}}'

    result = run("-", '{"a.b": "{n}", "n": [1, "é"]}', "--template", template)

    assert result.answers == ['{n} [1, "é"] {n} {"x": {"y": {}}}']
    assert run("-", "one\ntwo", "-t", "Say {prompt}").answers == ["Say one", "Say two"]
    assert run("a.csv", "a,b", "--input-format", "lines").answers == ["a,b"]


def test_ids_that_repeat_are_data_and_not_keys(run):
    lines = run("a.csv", "id,prompt\n7,One\n7,Two").lines

    assert [(line["key"], line["fields"]) for line in lines] == [(1, {"id": "7"}), (2, {"id": "7"})]


def test_what_is_guessed_or_left_out_is_told(run, caplog):
    run("a.csv", "Café survey\nprompt,attachment\nHi,a.png".encode("cp1252"))

    assert all(w in caplog.text for w in ("Windows-1252", "Café survey", "attaches nothing"))


@pytest.mark.parametrize(
    ("name", "text", "template", "words"),
    [
        ("a.csv", TABLE, None, "no column 'prompt'. Choose from: Home Town, Name"),
        ("a.csv", TABLE, "{name} {hom town}", "Did you mean 'Home Town'"),
        ("-", TABLE, "{nmae}", "no 'nmae'"),
        ("a.csv", TABLE, "{{name}}", "names no field"),
        ("a.csv", "a,b\n1,2\n1,2,3", "{a}", "line 3: it has 3 cell(s)"),
        ("a.csv", "a,b\n1,2\nTotal: 2", "{b}", "line 3: it has 1 cell(s)"),
        ("a.csv", 'a,b\n"1\n",2\n1,"open\n3,"4"', "{a}", "line 4: a cell begins with a quote"),
        ("a.csv", "a,A\n1,2", "{a}", "two columns"),
        ("a.csv", "prompt\n", None, "no prompts"),
        ("-", 'My prompts\n{"prompt": "a"}', None, "line 1: it is not one JSON value"),
        ("-", "{'prompt': 'a'}", None, "--input-format lines"),
        ("a.xlsx", b"PK\x03\x04\0\0", None, "it is binary"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_doubtful_input_is_refused_with_its_cause(endpoint, run, name, text, template, words):
    result = run(name, text, *(["--template", template] if template else []))

    assert (result.exit_code, endpoint.requests) == (2, [])
    assert words in result.stderr


def attaching(name):
    return '"Fine"\n' + json.dumps({"prompt": "Read", "attachments": [str(name)]})


@pytest.mark.parametrize("name", ["../in2/a.txt", "{}/in2/a.txt", "link.txt", "door/a.txt"])
def test_line_attaches_nothing_outside_its_folder_unless_a_flag_names_it(
    endpoint, run, tmp_path, name
):
    (other := tmp_path / "in2").mkdir()
    (other / "a.txt").write_text("Private")
    (tmp_path / "in" / "link.txt").symlink_to(other / "a.txt")
    (tmp_path / "in" / "door").symlink_to(other)
    text = attaching(name.format(tmp_path))

    refused = run("a.jsonl", text)

    assert (refused.exit_code, endpoint.requests) == (2, [])
    assert "line 2" in refused.stderr and f"--attach-from {other}" in refused.stderr
    assert run("a.jsonl", text, "--attach-from", other).answers == ["Fine", "Read"]


@pytest.mark.parametrize("name", [".env", "notes.txt"])
def test_line_cannot_attach_secrets_by_any_name(endpoint, run, tmp_path, name):
    (tmp_path / "in" / ".env").write_text("TOKEN=1")
    (tmp_path / "in" / "notes.txt").symlink_to(".env")

    result = run("a.jsonl", attaching(name), "--attach-from", tmp_path)

    assert (result.exit_code, endpoint.requests) == (2, [])
    assert "may hold secrets" in result.stderr


def test_two_gigabytes_are_refused_unread(cli, tmp_path):
    with (path := tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**31)

    result = cli("map", path)

    assert (result.exit_code, "is over 512 MiB" in result.stderr) == (2, True)
