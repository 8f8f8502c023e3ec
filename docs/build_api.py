"""Writes api.md from the docstrings of the public names. It imports none of the source."""

import ast
import doctest
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "Training": (
        "trainbus.engine.trainer",
        "trainbus.engine.optim",
        "trainbus.engine.run",
        "trainbus.engine.",
    ),
    "Events": ("trainbus.engine.events",),
    "Commands": ("trainbus.engine.commands", "trainbus.engine.media"),
    "Run folders and checkpoints": (
        "trainbus.sinks.run_folder",
        "trainbus.sinks.checkpoints",
        "trainbus._checkpoint",
        "trainbus.sinks.",
    ),
    "Stops, schedules and guards": ("trainbus.sinks.control",),
    "Logs": ("trainbus.sinks.logs", "trainbus.sinks.trackers", "trainbus.sinks.reports"),
    "Errors": ("trainbus.engine.errors",),
}
"""Each name goes under the longest start of its module's name, in this order."""
CALLED_BY_THE_ENGINE = {
    *("best_scores", "load_lazily", "run_config"),
    *("finish_window", "parts_to_save"),
}
HEAD = """# API reference

`make docs` writes this page from the docstrings. Import each name from `trainbus`. The examples
assume the [tutorial](tutorial.md)'s `model`, `optimizer`, `loss`, `trainer`, loaders and `evals`.
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


def public_definitions() -> Iterator[tuple[str, ast.ClassDef | Function]]:
    """Each with its module."""
    for listing in ("engine/__init__.py", "sinks/_public.py"):
        for line in ast.parse((ROOT / listing).read_text()).body:
            if isinstance(line, ast.ImportFrom) and line.module:
                path = ROOT / line.module.replace(".", "/")
                path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
                for node in ast.parse(path.read_text()).body:
                    if getattr(node, "name", None) in [alias.name for alias in line.names]:
                        yield line.module, node


def arguments_of(function: Function) -> str:
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(function.args))


def fields_of(kind: ast.ClassDef) -> Iterator[tuple[ast.AnnAssign, str]]:
    """A dataclass's own fields, each with the docstring below it."""
    for node, after in zip(kind.body, [*kind.body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            yield node, after.value.value if isinstance(after, ast.Expr) else ""


def constructor_of(kind: ast.ClassDef) -> str:
    for node in kind.body:
        if isinstance(node, Function) and node.name == "__init__":
            return arguments_of(node)
    if not kind.decorator_list:  # It inherits its arguments, or has none.
        return ", ".join(re.findall(r"^    ([\w*]+): ", ast.get_docstring(kind), re.M))
    arguments = ["*"] if "dataclass(frozen=True, kw_only=True)" in ast.unparse(kind) else []
    for node, _ in fields_of(kind):
        name, default = node.target.id, node.value and ast.unparse(node.value)
        if isinstance(node.value, ast.Call):
            options = {each.arg: ast.unparse(each.value) for each in node.value.keywords}
            arguments += ["*"] if "kw_only" in options and "*" not in arguments else []
            default = options.get("default", "{}" if "default_factory" in options else None)
        if name == "_":
            arguments.append("*")
        elif not name.startswith("_"):
            arguments.append(f"{name}={default}" if default else name)
    return ", ".join(arguments)


def prose(node: ast.ClassDef | Function) -> Iterator[str]:
    text, _, example = ast.get_docstring(node).partition("\n\nExample:\n")
    text, _, arguments = text.partition("\n\nArgs:")
    yield text
    if arguments:
        yield re.sub(
            r"\n    ([\w*]+): ", r"\n- `\1`: ", arguments.replace("\n" + " " * 8, " ")
        ).strip()
    if example:
        source = "".join(each.source for each in doctest.DocTestParser().get_examples(example))
        yield f"```python\n{source}```"


def entry(node: ast.ClassDef | Function, section: str) -> Iterator[str]:
    yield f"### {node.name}"
    if not isinstance(node, ast.ClassDef):
        prefix = "await " * isinstance(node, ast.AsyncFunctionDef)
        yield f"`{prefix}{node.name}({arguments_of(node)})`"
        yield from prose(node)
        return
    is_event = "Event" in map(ast.unparse, node.bases)
    is_made_by_users = not is_event and section not in ("Events", "Errors")
    if is_made_by_users and node.name not in ("Result", "Checkpoint", "DamagedCheckpoint"):
        yield f"`{node.name}({constructor_of(node)})`"
    yield from prose(node)
    if is_event:
        fields = (f"- `{field.target.id}`: {words}" for field, words in fields_of(node))
        yield "\n".join(" ".join(line.split()).removesuffix(":") for line in fields)
    for method in node.body:
        if isinstance(method, Function) and ast.get_docstring(method) and is_for_users(method.name):
            is_property = "property" in map(ast.unparse, method.decorator_list)
            yield f"#### {node.name}.{method.name}"
            yield "" if is_property else f"`{method.name}({arguments_of(method)})`"
            yield from prose(method)


def is_for_users(method: str) -> bool:
    return not method.startswith(("_", "on_")) and method not in CALLED_BY_THE_ENGINE


def page() -> str:
    starts = [(start, title) for title, starts in SECTIONS.items() for start in starts]
    found: dict[tuple[str, str], list[ast.ClassDef | Function]] = {key: [] for key in starts}
    for module, node in public_definitions():
        fitting = (key for key in starts if module.startswith(key[0]))
        found[max(fitting, key=lambda key: len(key[0]))].append(node)
    index, parts = ["| Section | Names |", "|---|---|"], []
    for section in SECTIONS:
        nodes = [node for (_, title), nodes in found.items() if title == section for node in nodes]
        links = ", ".join(f"[`{node.name}`](#{node.name.lower()})" for node in nodes)
        index.append(f"| {section} | {links} |")
        parts += [f"## {section}", *(part for node in nodes for part in entry(node, section))]
    return "\n\n".join(filter(None, [HEAD.strip(), "\n".join(index), *parts])) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page())
