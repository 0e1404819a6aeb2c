"""The manual as a site. The pages link to each other as files, so they also read well unbuilt.

uv run --all-extras --group docs sphinx-build -W -q -c docs . site
"""

import json
import shutil
from importlib import import_module
from pathlib import Path
from types import FunctionType

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from turnkeep.core.config import HOST_SETTINGS
from turnkeep.core.registry import installed_plugins

NAVIGATION = {
    "Start here": "tutorial concepts migrating",
    "Write an agent": "python tools hooks mcp workspace server-tools attachments structured-output "
    "reasoning long-conversations bulk testing",
    "Run it": "cli app editors server workers storage cost observability gateway",
    "Connect a model": "configuration endpoints openai local doctor",
    "Reference": "reference/api reference/toolsets reference/testing reference/plugins "
    "reference/settings reference/commands sessions",
    "Evidence and internals": "performance reliability conformance plugins ../ARCHITECTURE "
    "../CHANGELOG",
}
PUBLIC_MODULES = ("turnkeep", "turnkeep.toolsets", "turnkeep.testing", "turnkeep.doctor")
MADE_BY_TURNKEEP = ("Session", "Stream", "AsyncStream", "ModelRequest", "ToolContext", "Replay")

project = html_title = "turnkeep"
root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "benchmarks/**.md", "*/*/README.md"]
exclude_patterns = [".*", "site", "**/.*", "**/node_modules"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_click"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
smartquotes = False  # It would make a dash of an option's two hyphens.
maximum_signature_line_length = 90
myst_heading_anchors = 3
suppress_warnings = ["ref.python"]  # It takes the built-in `type` for an event's attribute.
default_role = "code"
add_module_names = False
autoclass_content = "both"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = python_use_unqualified_type_names = True
autodoc_default_options = {"members": True, "undoc-members": True}


class Settings(SphinxDirective):
    """Every setting, under the name of what declares it."""

    def run(self):
        owners = {"turnkeep": HOST_SETTINGS} | {p.name: p.settings for p in installed_plugins()}
        lines = []
        for owner, settings in owners.items():
            if settings:
                lines += [f"## {owner}", "| Setting | Default | Meaning |", "|---|---|---|"]
                lines += [*map(_row, settings), ""]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def _row(setting):
    default = "" if setting.default in (None, ()) else f"`{json.dumps(setting.default)}`"
    choices = ", ".join(f"`{each}`" for each in setting.choices)
    meaning = setting.description + (f" One of {choices}." if choices else "")
    return f"| `{setting.key}` | {default} | {meaning} |"


def _add_navigation(app, page, source):
    """A page of docs/ that NAVIGATION lacks is a warning, and so fails the build."""
    if page == root_doc:
        for caption, names in NAVIGATION.items():
            pages = "\n".join(f"docs/{name}" for name in names.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"
    elif page.startswith(("benchmarks/", "examples/", "tests/")):
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def _format_arguments(app, kind, name, thing, options, lines):
    """In place of napoleon as an extension, which takes an attribute's colon to end a type."""
    if "Args:" in lines:
        lines[:] = GoogleDocstring(lines).lines()


def _hide_constructor(app, kind, name, *_):
    return ("", None) if kind == "class" and name.rpartition(".")[2] in MADE_BY_TURNKEEP else None


def _check_public_names(app, env):
    described = env.domains.python_domain.objects
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            is_defined = isinstance(getattr(module, name), type | FunctionType)
            if is_defined and f"{module.__name__}.{name}" not in described:
                logging.getLogger(__name__).warning("docs/reference lacks %s", name)


def _add_index(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.add_directive("settings", Settings)
    app.connect("source-read", _add_navigation)
    app.connect("autodoc-process-docstring", _format_arguments)
    app.connect("autodoc-process-signature", _hide_constructor)
    app.connect("env-check-consistency", _check_public_names)
    app.connect("build-finished", _add_index)
