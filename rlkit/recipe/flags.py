"""`--key value` arguments, as entries that go over a recipe's."""

from collections.abc import Sequence

from rlkit.common.errors import InputError
from rlkit.common.yaml_file import Entry, Layer, parse, scalar, sequence

PLACE = "command line"


def parse_overrides(arguments: Sequence[str]) -> Layer:
    """A key alone means true, and several values make a list."""
    words: dict[str, list[str]] = {}
    current = None
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, value = argument[2:].partition("=")
            current = words[key.replace("-", "_")] = [value] if equals else []
        elif current is None:
            raise InputError(f"{PLACE}: `{argument}` belongs to no key. Write settings as `--key value`.")
        else:
            current.append(argument)
    return {key: _entry(values) for key, values in words.items()}


def _entry(words: list[str]) -> Entry:
    if not words:
        return Entry(True, PLACE)
    if len(words) > 1:
        return sequence([scalar(word, PLACE) for word in words], PLACE)
    word = words[0]
    if word.startswith(("[", "{")):
        try:
            structured = parse(word, PLACE, numbered=False)
            return Entry(structured.value, PLACE, word, structured.children)
        except InputError:
            pass  # text that only starts like a list, such as a prompt template
    return scalar(word, PLACE) if word else Entry("", PLACE, "")
