"""Take credentials out of the settings where they enter, so that nothing which stores or sends settings has them."""

import os
import re
from collections.abc import Callable
from typing import Any

MASK = "<hidden>"
SHORTEST = 6  # masking shorter values would garble ordinary words and numbers
_NAME = re.compile(
    r"^token$|(api|auth|access|hf|hub|bearer|session|refresh|github)[_-]?token$|(api|access|secret|private)[_-]?key$"
    r"|(password|passwd|secret|authorization|credentials?)$",
    re.IGNORECASE,
)
# Such names also hold a tokenizer's marks and the names of columns, so the value has to look like a credential too.
_LIKELY_NAME = re.compile(r"(token|key|auth|pass|passphrase|pwd|cookie)s?(_?\d+)?$", re.IGNORECASE)
_ORDINARY_NAME = re.compile(
    r"(^|_)((eos|bos|pad|unk|sep|cls|mask|stop|start|end|special)_tokens?"
    r"|(answer|column|field|group|label|metric|prompt|reward|score|solution|sort|text)_keys?)$",
    re.IGNORECASE,
)
_LIKELY_VALUE = re.compile(r"(Bearer |Basic |Token )?((?=.*\d)(?=.*[A-Za-z])(?![<\[{])\S{8,}|[A-Za-z]{20,})")
# The forms in which the Hub, OpenAI, Anthropic, GitHub, Slack, AWS and Google issue theirs, and a JSON Web Token.
_ISSUED = re.compile(r"(Bearer )?(hf_|sk-|gh[pousr]_|github_pat_|xox[a-z]-|AKIA|AIza|eyJ)(?=.*[A-Za-z0-9]{16})[\w.-]+")
_IN_URL = re.compile(r"(?<=://)([^/@\s]+)@|(?<=[?&])(?:\w*token|\w*key|password|secret)=([^&\s]+)&?", re.IGNORECASE)
_known: set[str] = set()


class Secret(str):
    """A setting that reads, prints and pickles as `shown`. Only `reveal` gives its value."""

    __slots__ = ("value",)
    value: Any

    def __new__(cls, shown: str, value: Any) -> "Secret":
        secret = super().__new__(cls, shown)
        secret.value = value
        return secret

    def __reduce_ex__(self, _: Any) -> tuple:
        return (type(None), ()) if self == MASK else (str, (str(self),))

    def __deepcopy__(self, _: Any = None) -> "Secret":
        return self

    __copy__ = __deepcopy__


def conceal(value: Any, key: Any = "") -> Any:
    """The setting with a `Secret` for each credential in it, at any depth. Without any, it is returned as it is."""
    named = bool(_NAME.search(str(key)))
    if isinstance(value, dict | list | tuple):
        is_likely = _LIKELY_NAME.search(str(key))  # then its entries count under that name, unless theirs says more
        return _mapped(value, lambda n, item: conceal(item, key if named or (is_likely and not _is_telling(n)) else n))
    if type(value) in (str, int) and value != "" and _is_credential(str(key), str(value)):
        remember(str(value))
        return Secret(MASK, value)
    if type(value) is str and re.fullmatch(r"\w+://\S+", value) and (found := _IN_URL.findall(value)):
        for login, parameter in found:
            remember(login, login.partition(":")[2], parameter)
        return Secret(_IN_URL.sub("", value).rstrip("?&"), value)
    return value


def _is_telling(name: Any) -> bool:
    return any(pattern.search(str(name)) for pattern in (_NAME, _LIKELY_NAME))


def could_be_credential(value: str) -> bool:
    """By its form alone, whatever it is called."""
    return bool(_LIKELY_VALUE.fullmatch(value))


def _is_credential(name: str, value: str) -> bool:
    is_likely = _LIKELY_NAME.search(name) and not _ORDINARY_NAME.search(name) and _LIKELY_VALUE.fullmatch(value)
    return bool(_NAME.search(name) or (is_likely and not os.path.exists(value)) or _ISSUED.fullmatch(value))


def reveal(value: Any) -> Any:
    """The real setting, for the one call that needs it."""
    if isinstance(value, dict | list | tuple):
        return _mapped(value, lambda _, item: reveal(item))
    return value.value if isinstance(value, Secret) else value


def without_secrets(value: Any) -> Any:
    """A concealed setting as plain values to store, without its secret entries and without the logins of URLs."""

    def hidden(item: Any) -> bool:
        return isinstance(item, Secret) and item == MASK

    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not hidden(item)}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value if not hidden(item)]
    return None if hidden(value) else str(value) if isinstance(value, Secret) else value


def remember(*values: str) -> None:
    """Have `masked` look for these."""
    _known.update(values)


def masked(text: str) -> str:
    """For text that users' code or a library wrote, such as an error, which may quote a credential."""
    values = _known | {value for name, value in os.environ.items() if _is_credential(name, value)}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, MASK) if len(value) >= SHORTEST else text
    return text


def _mapped(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Apply `change` to each name and item. If nothing changes, the container itself is returned and not a copy."""
    pairs = list(container.items()) if isinstance(container, dict) else [("", item) for item in container]
    items = [change(name, item) for name, item in pairs]
    if all(new is old for new, (_, old) in zip(items, pairs, strict=True)):
        return container
    return dict(zip(container, items, strict=True)) if isinstance(container, dict) else items
