"""Split a completion into steps, and find the token at which each one ends."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Steps(NamedTuple):
    texts: list[str]
    ends: list[int]


def split_steps(ids: Sequence[int], separator: str, decode: Callable[[Sequence[int]], str]) -> Steps:
    """A step ends on the token that completes its separator, and the last step on the last token.

    Blank pieces are no steps. Ends come from decoding prefixes of `ids`: the text may tokenize differently.
    """
    text = decode(ids)
    steps, offset, end = Steps([], []), 0, 0
    for piece in text.split(separator):
        offset += len(piece) + len(separator)
        if piece.strip():
            end = _token_completing(text[:offset], ids, decode, end)
            steps.texts.append(piece)
            steps.ends.append(end)
    if steps.ends:
        steps.ends[-1] = len(ids) - 1
    return steps


def _token_completing(text: str, ids: Sequence[int], decode: Callable[[Sequence[int]], str], start: int) -> int:
    # A prefix that stops inside a character decodes to a placeholder, which must not count as that character.
    def reached(last: int) -> bool:
        prefix = decode(ids[: last + 1])
        return len(prefix) > len(text) or prefix == text

    return bisect_left(range(len(ids)), True, lo=start, key=reached)
