"""`--tools FILE.py`: the public functions that a file defines, and its Tool objects."""

import inspect
import sys
import traceback
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from turnkeep.agent.results import describe
from turnkeep.agent.tools import Tool, ToolLike
from turnkeep.core.errors import ConfigError


def load_tools(path: Path) -> list[ToolLike]:
    module = _run(path)
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    public = list(
        {
            id(value): value for name in names if (value := getattr(module, name, None)) is not None
        }.values()
    )
    declared = [value for value in public if isinstance(value, Tool)]
    functions = [
        value
        for value in public
        if callable(value)
        and inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
        and all(tool.fn is not value for tool in declared)
    ]
    if not declared and not functions:
        raise ConfigError(f"{path} defines no public function, so it has no tool to offer.")
    return [*declared, *functions]


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no tools file {path}.")
    name, source = f"turnkeep_tools_{len(sys.modules)}", str(path.absolute())
    spec = spec_from_loader(name, loader := SourceFileLoader(name, source))
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    # Last, so that it can import its neighbours and none of them can shadow a library.
    sys.path.append(str(path.absolute().parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(loader.source_to_code(path.read_bytes(), source), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno
            for each in traceback.extract_tb(error.__traceback__)
            if each.filename == source
        ]
        where = f", line {lines[-1]}" if lines else ""
        is_encoding = any(sign in str(error) for sign in ("null bytes", "codec", "Non-UTF-8"))
        advice = " Save it as UTF-8." if is_encoding else ""
        raise ConfigError(f"Cannot load {path}{where}: {describe(error)}.{advice}") from None
    return module
