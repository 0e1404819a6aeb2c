"""The built-in model, really downloaded and really run."""

import json
import subprocess

import psutil
import pytest
from support import WEATHER_TOOLS, live_setting, run_turnkeep, turnkeep_command

pytest.importorskip("xllamacpp", reason="needs the `local` extra")


def kill_on_seeing(words, *arguments):
    """Kill turnkeep as rudely as possible, and return the processes that outlive it."""
    command = turnkeep_command("ask", "--local", *arguments)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any(any(word in line for word in words) for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert children
    _, alive = psutil.wait_procs(children, timeout=10)
    return [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.timeout(1200)
def test_main_job_survives_an_interrupted_download_and_leaves_no_process(home):
    live_setting("TURNKEEP_TEST_DOWNLOAD", "a download of 700 MB")
    question = "--tools", WEATHER_TOOLS, "What is the weather in Lima?"
    assert kill_on_seeing(["Downloading", "Converting"], *question) == []

    answer = json.loads(run_turnkeep("ask", "--local", "--json", *question).stdout)

    assert [m["content"] for m in answer["messages"] if m["role"] == "tool"] == ["19 °C, overcast"]
    assert "19" in answer["text"]
    [own_model] = home.rglob("*.gguf")
    own = run_turnkeep("ask", "--local", "--model", own_model, "--set", "max_tokens=4", "Count.")
    assert own.stdout.strip()
    assert kill_on_seeing(["Loading"], "--model", own_model, *question) == []
    own_model.unlink()


def test_model_that_is_no_gguf_file_is_explained(tmp_path):
    (file := tmp_path / "model.gguf").write_text("<html>")

    assert "not a GGUF file" in run_turnkeep("ask", "--local", "--model", file, "Hi").stderr
    assert (
        "there is no file" in run_turnkeep("ask", "--local", "--model", "missing.gguf", "Hi").stderr
    )
