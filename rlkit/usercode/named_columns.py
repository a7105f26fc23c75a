"""Which columns of a row an environment's `reset` can be reading."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rlkit.usercode.functions import keyword_parameters


def columns_read(environment: Any) -> Callable[[str], bool]:
    """Those that `reset` names. If it takes `**row`, also those that are spelt out in its class's files."""
    names = set(keyword_parameters(environment.reset))
    parameters = inspect.signature(environment.reset).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        kinds = [type(environment), *(kind for kind in type(environment).__mro__ if "reset" in vars(kind))]
        try:
            sources = [inspect.getsource(sys.modules[module]) for module in {kind.__module__ for kind in kinds}]
        except (KeyError, OSError, TypeError):  # a notebook's class has no file, and may read any column
            return lambda name: True
        names |= {name for source in sources for name in _spelt_names(source)}
    return names.__contains__


def _spelt_names(source: str) -> Iterator[str]:
    """As in `row["level"]`, `"{level}".format(**row)`, or a function or a dataclass that is handed `**row`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from (node.value, *re.findall(r"\{\s*(\w+)", node.value))
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
