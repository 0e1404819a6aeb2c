import pytest

from turnkeep.testing import tool_use
from turnkeep.toolsets import Workspace


def skill(name, description="Does things.", body="Step one.", more=""):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\n{body}\n"


def system(workspace):
    return "\n".join(fragment["text"] for fragment in workspace.system)


def test_instructions_come_from_the_user_then_from_the_root_down(put, folder, user_home, tmp_path):
    put({".claude/CLAUDE.md": "First."}, user_home)
    put({"AGENTS.md": "Above the repository."}, tmp_path)
    put({".git/HEAD": "", "CLAUDE.md": "Second.", "a/b/AGENTS.md": "Third."})
    put({"a/b/CLAUDE.md": "Shadowed.", "a/b/c/AGENTS.md": "Nested."})

    workspace = Workspace(folder / "a/b")

    said = [fragment["text"].rpartition("\n")[2] for fragment in workspace.system[1:]]
    assert said == ["First.", "Second.", "Third."]
    assert workspace.instructions[1] == folder / "CLAUDE.md"


def test_nested_instructions_come_once_when_a_file_below_is_touched(coder, put, endpoint):
    put({"top": "", "sub/AGENTS.md": "Use tabs.", "sub/deep/a": "", "sub/b": ""})
    reader = coder()

    reader.call("read", path="top")
    assert "Use tabs." not in str(endpoint.bodies[-1])
    reader.turn(tool_use("read", {"path": "sub/deep/a"}), tool_use("read", {"path": "sub/b"}))
    assert {"instructions": "sub/AGENTS.md"} in [getattr(e, "data", 0) for e in reader.events]
    coder().call("read", path="sub/b")
    assert str(endpoint.bodies[-1]).count("Use tabs.") == 1


def test_only_names_and_descriptions_are_in_the_prompt_and_the_project_wins(put, folder, user_home):
    put({".agents/skills/zip/SKILL.md": skill("zip", "The user's.")}, user_home)
    put({".claude/skills/pdf/SKILL.md": skill("pdf", "Shadowed.")}, user_home)
    windows = "\ufeff" + skill("pdf", ">\n  The\n  project's.").replace("\n", "\r\n")
    manual = skill("ship", more="disable-model-invocation: true\n")
    put({".claude/skills/pdf/SKILL.md": windows, ".agents/skills/ship/SKILL.md": manual})

    workspace = Workspace(folder)

    assert system(workspace).endswith("tool.\n- pdf: The project's.\n- zip: The user's.")
    assert workspace.expand("/ship today").endswith("Step one.\n\ntoday")
    assert workspace.warnings == []


@pytest.mark.parametrize(
    "text",
    [
        "No front matter.",
        skill("[unended"),
        skill("Bad Name"),
        skill("bad", "x" * 1025),
        b"\0\1",
        None,
    ],
    ids=range(6),
)
def test_a_broken_skill_is_named_and_skipped(put, folder, tmp_path, text):
    put({".agents/skills/good/SKILL.md": skill("good"), ".agents/skills/bad/SKILL.md": text or ""})
    if text is None:
        put({"private": skill("bad")}, tmp_path)
        (folder / ".agents/skills/bad/SKILL.md").unlink()
        (folder / ".agents/skills/bad/SKILL.md").symlink_to(tmp_path / "private")

    workspace = Workspace(folder)

    assert [*workspace.skills] == ["good"]
    assert ["bad/SKILL.md" in each for each in workspace.warnings] == [True]


def test_a_skill_and_its_files_load_unasked_and_it_grants_nothing(coder, put, user_home):
    files = {"SKILL.md": skill("pdf", more="allowed-tools: shell write\n"), "forms.md": "Fields."}
    put(files, home := user_home / ".agents/skills/pdf")
    user = coder()

    assert user.call("skill", name="pdf").endswith(f"{home}:\n\nStep one.")
    assert user.call("read", path=f"{home}/forms.md") == "1\tFields."
    assert "Did you mean 'pdf'" in user.call("skill", name="pdfs") and user.asked == []
    user.sh("true")
    assert len(user.asked) == 1


def test_what_was_loaded_survives_compaction(coder, put, endpoint):
    put({".agents/skills/pdf/SKILL.md": skill("pdf"), "sub/AGENTS.md": "Use tabs.", "sub/a": ""})
    user = coder()
    user.call("skill", name="pdf"), user.call("read", path="sub/a"), user.call("list")
    assert str(endpoint.bodies[-1]).count("Step one.") == 1
    assert endpoint.bodies[-1]["system"] == endpoint.bodies[0]["system"]

    endpoint.reply("A summary of all that happened so far, in enough words to count as one.")
    assert user.session.compact()
    seen = len(endpoint.bodies)
    coder().call("list")

    for body in map(str, endpoint.bodies[seen:]):
        assert "A summary of" in body and body.count("Step one.") == body.count("Use tabs.") == 1


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/fix 12 'two words' \\1 $1", "Fix 12 'two words' \\1 $1. First 12, then two words. $10"),
        ("/git:log since Monday", "Show the log.\n\nsince Monday"),
        ("/etc/hosts is wrong", "/etc/hosts is wrong"),
        ("fix it", "fix it"),
    ],
)
def test_a_command_is_filled_with_its_arguments(put, folder, user_home, typed, sent):
    front = "\ufeff---\r\ndescription: Fix it\r\nargument-hint: [a] [b]\r\n---\r\n"
    put({".claude/commands/fix.md": f"{front}Fix $ARGUMENTS. First $1, then $2. $10\r\n"})
    put({".agents/commands/git/log.md": "Show the log.".encode("utf_16")}, user_home)

    assert Workspace(folder).expand(typed) == sent
    assert Workspace(folder).commands["fix"].description == "Fix it"
