"""Tell the settings that a user chose from those that were worked out from them, so those can be worked out again."""

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from rlkit.common.errors import InputError, nearest
from rlkit.config.key_lookup import library_class


class Provenance:
    """For a dataclass. A value is the user's if it was given to the constructor or to `replace`, or was assigned."""

    # For each field that was worked out, what stood there before. Shallow copies share it, so never change it in place.
    _derived: dict[str, Any] = {}  # noqa: RUF012
    _tracks = False  # off while the constructor or `deriving` makes the assignments

    def __new__(cls, *_: Any, **named: Any) -> Any:
        config = super().__new__(cls)
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        # `dataclasses.replace` passes every field as if the user had given it, and offers no hook. Only its frame
        # knows the original. A hidden field could carry that too, but would show in `asdict` and in TRL's parser.
        if caller.f_globals is vars(dataclasses):
            original = caller.f_locals[caller.f_code.co_varnames[0]]
            changed = _changed_by_replace(list(named), _names(cls))
            config._derived = {key: value for key, value in original._derived.items() if key not in changed}
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        if self._tracks and not name.startswith("_"):
            self._check_name(name)
            self._derived = {key: given for key, given in self._derived.items() if key != name}
        super().__setattr__(name, value)

    def _check_name(self, name: str) -> None:
        names = _names(self)
        if name in names or hasattr(type(self), name):
            return
        # A subclass may keep any attribute that its methods name, and others unless they look like a misspelt setting.
        subclasses = type(self).__mro__[: type(self).__mro__.index(library_class(self))]
        methods = (method for kind in subclasses for method in vars(kind).values() if inspect.isfunction(method))
        is_own = any(name in method.__code__.co_names for method in methods)
        if not is_own and (not subclasses or get_close_matches(name, names, cutoff=0.85)):
            raise InputError(
                f"{type(self).__name__} has no setting `{name}`.{nearest(name, names)} For values of your own, "
                "use a subclass."
            )

    @contextmanager
    def deriving(self, afresh: bool) -> Iterator[None]:
        """What is assigned inside counts as worked out. With `afresh`, what was worked out earlier is undone first."""
        if afresh:
            vars(self).update(self._derived, _derived={})
        before, self._tracks = {name: getattr(self, name) for name in _names(self)}, False
        try:
            yield
        finally:
            derived = {name: given for name, given in before.items() if _is_derived(getattr(self, name), given, before)}
            self._derived, self._tracks = derived | self._derived, True


def _is_derived(value: Any, given: Any, settings: dict[str, Any]) -> bool:
    """A new list or mapping still counts as the user's, since undoing it would lose an edit such as `append`."""
    plain = value is None or isinstance(value, str | int | float)
    return value is not given and (plain or any(value is other for other in settings.values()))


def _changed_by_replace(passed: list[str], declared: list[str]) -> list[str]:
    """`replace` passes its caller's changes first, and then the other fields in the order of their declaration."""
    places = [declared.index(name) if name in declared else len(declared) for name in passed]
    return passed[: max((at for at in range(1, len(places)) if places[at] < places[at - 1]), default=0)]


def _names(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]
