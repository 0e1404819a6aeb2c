import pytest

from turnkeep import ConfigError


def test_modes_that_are_no_list_are_not_ignored(make_agent):
    with pytest.raises(ConfigError, match="modes takes a list"):
        make_agent(anthropic_reasoning_capabilities={"modes": "adaptive"})


@pytest.mark.parametrize("field", ['modes = "adaptive"', 'efforts = "high"', "levels = []"])
def test_mistake_in_a_profile_s_reasoning_names_the_profile(home, make_session, field):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f"[profiles.office]\nreasoning = {{ {field} }}")

    with pytest.raises(ConfigError, match="reasoning in the profile office"):
        make_session(preset="default", profile="office").send("Hi")
