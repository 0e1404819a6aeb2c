"""A folder for one long run."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder():
    """It is also TURNKEEP_HOME, so that a run leaves the user's own files alone."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TURNKEEP_HOME"] = folder
        yield Path(folder)
