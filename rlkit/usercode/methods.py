"""A user's own advantage or loss: how a config holds it, which arguments it may take, and how it is called."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from rlkit.common.errors import InputError, nearest
from rlkit.common.secrets import reveal
from rlkit.usercode.blame import blamed
from rlkit.usercode.functions import keyword_parameters, name_of, unsupplied
from rlkit.usercode.loader import import_named, names_code

SURROGATE_SETTINGS = """epsilon epsilon_high delta sapo_temperature_pos sapo_temperature_neg vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg""".split()
# The arguments that each kind of function can take, beside the entries of its `_kwargs`.
OFFERED = {
    "advantage": ["rewards", "lengths", "scores"],
    "surrogate": [*"new old advantages live ref entropy ratio sampler_weights".split(), *SURROGATE_SETTINGS],
}


class Method(str):
    """A function that reads, prints and pickles as its name, so that checkpoints and trackers can store the config."""

    function: Callable[..., Any]

    def __new__(cls, name: str, function: Callable[..., Any]) -> "Method":
        method = super().__new__(cls, name)
        method.function = function
        return method

    def __reduce_ex__(self, _: Any) -> tuple:
        return str, (str(self),)

    def __deepcopy__(self, _: Any = None) -> "Method":
        return self

    __copy__ = __deepcopy__


def as_method(key: str, value: Any) -> Any:
    """A function, or its `file.py:function`, becomes a `Method`. A built-in name stays as it is."""
    if callable(value):
        return Method(f"{getattr(value, '__module__', None) or 'functools'}.{name_of(value)}", value)
    if type(value) is str and names_code(value):
        return Method(value, import_named(value, f"`{key}`:"))
    return value


def named_by(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments that a method asks for. Those of a torch module are in its `forward`."""
    return keyword_parameters(function.forward if isinstance(function, nn.Module) else function)


def call_by_name(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    return function(**{name: offered[name] for name in named_by(function) if name in offered})


def call_method(key: str, method: Method, offered: Mapping[str, Any]) -> Any:
    """It gets copies of the tensors, so that working in place cannot change what the other terms of the loss read."""
    copies = {name: value.clone() if isinstance(value, Tensor) else value for name, value in offered.items()}
    with blamed(lambda _, cause: InputError(f"`{key}`: {method} raised {cause}.")):
        return call_by_name(method.function, copies)


def check_method(key: str, method: str, options: Any) -> None:
    """Every argument that the function needs must be on offer, and every option must be one of its arguments."""
    options = options or {}
    if not isinstance(options, dict):
        raise InputError(f"`{key}_kwargs` takes a mapping of arguments, not `{options}`.")
    if not isinstance(method, Method):
        if options:
            raise InputError(f"`{key}_kwargs` is for a function of your own, and `{key}` is `{method}`. Leave it out.")
        return
    try:
        json.dumps(reveal(options))
    except (TypeError, ValueError):
        raise InputError(f"`{key}_kwargs` is stored as JSON. Bind other values with `functools.partial`.") from None
    parameters = named_by(method.function)
    from_config = {*SURROGATE_SETTINGS}.intersection(OFFERED[key]).difference(options)
    for name, parameter in parameters.items():
        if name in from_config and parameter.default is not parameter.empty:
            raise InputError(
                f"`surrogate`: {method} has a default for `{name}`, which the config's own `{name}` would replace. "
                "Remove the default, or rename the argument."
            )
    for name in options:
        if name not in parameters:
            raise InputError(f"`{key}_kwargs` has `{name}`, which {method} does not name.{nearest(name, parameters)}")
    known = [*OFFERED[key], *options]
    for name in unsupplied(parameters, known):
        raise InputError(
            f"`{key}`: {method} needs `{name}`.{nearest(name, known)} Give it in `{key}_kwargs`, or name one of: "
            f"{', '.join(name for name in OFFERED[key] if name not in SURROGATE_SETTINGS)}."
        )
