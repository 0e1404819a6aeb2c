import os

import pytest


@pytest.fixture(autouse=True)
def no_real_credentials(tmp_path, monkeypatch):
    """The libraries find nothing of this machine's, and never ask a metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "CLOUD_ML_")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent"))
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path / "anthropic"))
