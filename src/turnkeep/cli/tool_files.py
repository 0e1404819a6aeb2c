"""`--tools FILE.py`: the public functions that a file defines, and its Tool objects."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.tools.tool import Tool, ToolLike
from turnkeep.tools.values import describe


def load_tools(path: Path) -> list[ToolLike]:
    if not path.is_file():
        raise ConfigError(f"There is no tools file {path}.")
    with blamed_on(path):
        tools = _tools_in(run_file(path))
    if not tools:
        raise ConfigError(f"{path} defines no public function, so it has no tool to offer.")
    return tools


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    source = str(path.absolute())
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [each.lineno for each in frames if each.filename == source]
        where = f", line {lines[-1]}" if lines else ""
        is_encoding = any(sign in str(error) for sign in ("null bytes", "codec", "Non-UTF-8"))
        advice = " Save it as UTF-8." if is_encoding else ""
        raise ConfigError(f"Cannot load {path}{where}: {describe(error)}.{advice}") from None


def run_file(path: Path) -> ModuleType:
    name, source = f"turnkeep_tools_{len(sys.modules)}", str(path.absolute())
    spec = spec_from_loader(name, loader := SourceFileLoader(name, source))
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    # Last, so that it can import its neighbours and none of them can shadow a library.
    sys.path.append(str(Path(source).parent))
    exec(loader.source_to_code(loader.get_data(source), source), vars(module))
    return module


def _tools_in(module: ModuleType) -> list[ToolLike]:
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    values: list[Any] = [getattr(module, name, None) for name in names]
    public = {id(value): value for value in values}.values()  # An alias is no second tool.
    declared = [value for value in public if isinstance(value, Tool)]
    functions = [
        value
        for value in public
        if _is_function(value)
        and value.__module__ == module.__name__
        and all(tool.fn is not value for tool in declared)
    ]
    return [*declared, *functions]


def _is_function(value: Any) -> bool:
    """Plain or decorated. A proxy, such as an RPC client, claims every attribute if it is asked."""
    is_wrapper = callable(value) and inspect.getattr_static(value, "__wrapped__", None)
    return inspect.isfunction(inspect.unwrap(value) if is_wrapper else value)
