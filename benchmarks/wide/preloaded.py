"""What workers are forked with, so that none of them spends seconds on imports."""

import gc
from importlib import import_module

for name in ("wide.interfaces", "wide.jobs", "turnkeep.app.launch", "mcp", "psycopg", "jsonschema"):
    import_module(name)
# A program would load few of those, so the collector is left only the SDK to walk.
gc.freeze()
import_module("anthropic_plugins.transport.calls")
