"""What the long runs share. Importing it makes the helpers of tests/ importable."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))


@contextmanager
def scratch_folder():
    """It is also TURNKEEP_HOME, so that a run leaves the user's own files alone."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TURNKEEP_HOME"] = folder
        yield Path(folder)
