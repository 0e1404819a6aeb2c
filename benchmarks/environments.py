"""The interpreters and variables that clients run with."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import platformdirs
from workloads import KEY

CACHE = platformdirs.user_cache_path("turnkeep-benchmarks")
PEERS = Path(__file__).parent / "peers"
# Only what a program needs in order to run, so that no key, proxy or tracing setting gets through.
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")


@cache
def python(environment):
    """Installed on first use, with the Python that runs turnkeep."""
    if environment is None:
        return sys.executable
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    folder = CACHE / f"{environment}-{version}"
    interpreter = str(folder / "bin" / "python")
    subprocess.run(
        ["uv", "venv", "-q", "--allow-existing", "-p", sys.executable, folder], check=True
    )
    install = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", interpreter]
    subprocess.run([*install, "-r", PEERS / f"{environment}.txt"], check=True)
    return interpreter


def variables(url, home):
    return {
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        **dict.fromkeys(("HOME", "TMPDIR", "TURNKEEP_HOME", "LLM_USER_PATH"), str(home)),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "AGNO_TELEMETRY": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
