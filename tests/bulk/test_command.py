import json
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner
from support import ROOT, turnkeep_command, types_in

from turnkeep.cli.main import main
from turnkeep.testing import Script

CLEAN = '"één"\n{"key": "b", "prompt": "two"}\n{"id": 7, "prompt": "three"}\n"four"\n'


@pytest.fixture
def run(flags):
    def run(*arguments, stdin=""):
        command = ["map", *map(str, [*flags, *arguments])]
        result = CliRunner().invoke(main, command, input=stdin, catch_exceptions=False)
        result.lines = {line["key"]: line for line in map(json.loads, result.stdout.splitlines())}
        return result

    return run


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", " \n\n").strip()]
)
def test_lines_in_give_lines_out_however_the_file_was_saved(echo, run, text):
    result = run(stdin=text.encode())

    answers = {key: line["text"] for key, line in result.lines.items()}
    assert answers == {1: "ÉÉN", "b": "TWO", 7: "THREE", 4: "FOUR"}
    assert (result.exit_code, result.stderr[:30]) == (0, "4 answered, 0 short, 0 failed ")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"plain words", "not one JSON value"),
        (b"[" * 100_000, "deeper than"),
        (b'["a"]', "neither"),
        (b'{"promt": "a"}', "Did you mean 'promt'"),
        (b'{"key": 1, "prompt": "a"}', "used before"),
        (b'{"key": [], "prompt": "a"}', "a key is"),
        (b'{"prompt": "a", "attachments": 5}', "a list"),
        (b'{"key": "a"}', "no prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_line_is_named_before_anything_is_paid(endpoint, run, line, words):
    result = run(stdin=b'"fine"\n\n' + line)

    assert (result.exit_code, endpoint.requests) == (2, [])
    assert "line 3" in result.stderr and words in result.stderr


def test_attachment_is_found_beside_the_input_and_a_missing_one_fails_alone(
    endpoint, echo, run, tmp_path
):
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.4")
    lines = [json.dumps({"prompt": "Read", "attachments": [name]}) for name in ("a.pdf", "b.pdf")]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    result = run(tmp_path / "in.jsonl")

    assert (result.exit_code, result.lines[1]["text"]) == (1, "READ")
    assert "b.pdf" in result.lines[2]["error"]["message"]
    assert "document" in types_in(endpoint.bodies[0])


def test_schema_gives_output_and_a_short_answer_gives_status_3(endpoint, run, tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    endpoint.play(Script(['{"n": 1}']), Script(["{"], "max_tokens"))

    result = run("--schema", path, "-n", 1, stdin='"a"\n"b"')

    assert (result.exit_code, result.lines[1]["output"]) == (3, {"n": 1})
    assert result.lines[2]["error"]["category"] == "output"


def test_kill_before_the_batchs_id_arrives_does_not_pay_twice(batches, flags, run, tmp_path):
    (path := tmp_path / "in.jsonl").write_text(CLEAN, "utf-8")
    arguments, accepted, killed = (
        [path, "--job", "j", "--batch"],
        *(threading.Event() for _ in "ab"),
    )
    batches.on_submit = lambda: accepted.set() or (killed.wait(60) and None)
    with subprocess.Popen(turnkeep_command("map", *flags, *arguments)) as process:
        accepted.wait(100)
        process.kill()
    killed.set()
    assert len(batches.batches) == 1

    result = run(*arguments)

    assert (len(result.lines), result.exit_code, len(batches.batches)) == (4, 0, 1)


def test_job_killed_twice_under_a_rate_limit_gives_each_input_one_result():
    script = ROOT / "benchmarks" / "bulk" / "killed_twice.py"
    command = [sys.executable, script, "--inputs", "45", "--rate", "12"]

    report = json.loads(subprocess.check_output(command))

    assert (report["results"], report["distinct and right"]) == (45, 45)
    assert report["asked again after its result was printed"] == 0
    assert report["answered twice, in flight at a kill"] <= 2 * 8
