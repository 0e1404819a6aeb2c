from turnkeep.app.memory import Preferences, PromptHistory


def test_files_that_an_editor_saved_as_utf_16_are_read_and_can_be_added_to(home):
    home.mkdir()
    (home / "app.json").write_text('{"theme": "nord"}', "utf-16")
    (home / "prompts.jsonl").write_text('"Grüße"\n', "utf-16")

    PromptHistory(is_kept=True).add("More")

    assert Preferences.load().theme == "nord"
    assert PromptHistory(is_kept=True).of_earlier_runs == {"Grüße", "More"}


def test_one_torn_line_does_not_cost_the_other_prompts(home):
    home.mkdir()
    (home / "prompts.jsonl").write_bytes(b'"One"\n\0\0\0\n"Two"\n')

    assert PromptHistory(is_kept=True).of_earlier_runs == {"One", "Two"}
