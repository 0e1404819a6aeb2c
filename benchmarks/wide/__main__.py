"""`python benchmarks/wide`. It builds on its neighbours, so it is imported from their folder."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from wide.run import main

main()
