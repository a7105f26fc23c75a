"""The user's own files that a Python file imports, found by reading it, since a function imports only when it runs."""

import ast
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path

INSTALLED = ("site-packages", "dist-packages")


def with_imports(files: Iterable[Path], root: Path) -> set[Path]:
    """These files, and all that they import directly or not. `root` is the folder of the user's code."""
    path = [*(Path(folder).resolve() for folder in sys.path), root]
    found, waiting = set[Path](), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) in found:
            continue
        found.add(file)
        for level, name in _imports(file):
            if level:
                waiting += [f for folder in file.parents[level - 1 : level] for f in _files_of(name, folder)]
            elif folder := next((folder for folder in path if _files_of(name, folder)), None):
                waiting += _files_of(name, folder) if _is_users(name.partition(".")[0], folder, root) else []
    return found


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    """The number of leading dots, and the dotted name. What follows `from x import` may be a module too."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about the file's syntax, which its import gives
            tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # also left to its import, which blames the line
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module}.{alias.name}" if module else alias.name) for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield len(name) - len(name.lstrip(".")), name.lstrip(".")


def _files_of(name: str, folder: Path) -> list[Path]:
    """Those in the folder that importing the name runs: its packages', and its own."""
    parts = name.split(".")
    places = (folder.joinpath(*parts[: end + 1]) for end in range(len(parts)))
    return [Path(file) for place in places for file in (place / "__init__.py", f"{place}.py") if os.path.isfile(file)]


def _is_users(package: str, folder: Path, root: Path) -> bool:
    """A library that was installed from a checkout lies outside `site-packages`, but has a distribution's name."""
    if package == "rlkit" or package in sys.stdlib_module_names or set(folder.parts) & set(INSTALLED):
        return False
    return folder == root or not any(distributions(name=package))
