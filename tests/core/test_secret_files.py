import pytest

from turnkeep.core.secret_files import holds_secrets

SECRET = """.env a/b/.ENV .env.local .env.bak prod.env .envrc .netrc .npmrc .git/config id_rsa
id_ed25519.old .ssh/work tls/example.com.key Server.PEM .aws/credentials credentials.json
config/secrets.prod.yml prod.tfvars secrets/db_password.txt service-account-1.json .mcp.json"""
ORDINARY = """.env.example .env.local.sample example.env .ENV.Template secrets.example.yml env.py
secrets.py src/secrets/vault.go docs/credentials.md id_rsa.pub .env/lib/site.py keys.ts config.toml
.gitignore environment.yml tokenizer.json"""


def test_files_are_known_by_name_at_any_depth_and_in_any_case(tmp_path):
    assert [name for name in SECRET.split() if not holds_secrets(tmp_path / name)] == []
    assert [name for name in ORDINARY.split() if holds_secrets(tmp_path / name)] == []


@pytest.mark.parametrize("name", ["link", ".env.example", "hard", "envs/dev", "keys/work"])
def test_another_name_for_a_secret_file_is_secret_too(tmp_path, name):
    for folder in ("envs", ".ssh"):
        (tmp_path / folder).mkdir()
    for file in (".env", "envs/dev", "envs/notes", ".ssh/work"):
        (tmp_path / file).touch()
    links = {"link": ".env", ".env.example": "link", ".env.dev": "envs/dev", "keys": ".ssh"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    (tmp_path / "hard").hardlink_to(tmp_path / ".env")

    assert holds_secrets(tmp_path / name)
    assert not holds_secrets(tmp_path / "envs/notes")


def test_turnkeeps_own_folders_and_any_store_are_secret(make_agent, home, tmp_path):
    make_agent(store=tmp_path / "chats.db")

    assert all(map(holds_secrets, [home / "config.toml", home / "cache/a", tmp_path / "chats.db"]))
    assert holds_secrets(tmp_path / "chats.db-wal")
    assert not holds_secrets(f"{home}-work/a")
