"""What a chat template says about its model, and about a text."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from rlkit.common.errors import InputError
from rlkit.data.chat import Message

# These stand for the turns, to find what the template writes around them.
FIRST, REPLY, SECOND = "rlkitfirstrlkit", "rlkitreplyrlkit", "rlkitsecondrlkit"
QUESTION = {"role": "user", "content": FIRST}
CHAT = [QUESTION, {"role": "assistant", "content": REPLY}, {"role": "user", "content": SECOND}]

Render = Callable[[list[Message], bool], str]  # messages, and whether to open the reply


def _rendered(render: Render, messages: list[Message], open_reply: bool) -> str:
    with suppress(InputError):  # as from a template that takes no system message
        return render(messages, open_reply)
    return ""


def closes_turns(render: Render, end_tokens: Collection[str]) -> bool:
    """Whether the model ends a reply as its template does. A base model that ships a template does not.

    gpt-oss has its end token after the last reply alone, and GLM's is the start of the next turn.
    """
    last = _rendered(render, CHAT[:2], False).partition(REPLY)[2]
    inner = _rendered(render, CHAT, False).partition(REPLY)[2].partition(SECOND)[0]
    return any(token.strip() and token in last + inner for token in end_tokens)


@dataclass(frozen=True)
class Markup:
    """What a template writes around a question."""

    start_token: str
    openers: tuple[str, ...]  # the special tokens with which a chat can begin
    before: str
    after: str
    later: tuple[str, ...]  # the special tokens in `after`

    @classmethod
    def of(cls, render: Render, special_tokens: Collection[str], start_token: str | None) -> Self:
        start = start_token or ""
        before, _, after = _rendered(render, [QUESTION], True).partition(FIRST)
        with_system = _rendered(render, [{"role": "system", "content": SECOND}, QUESTION], True)
        before, with_system = (text.strip().removeprefix(start).lstrip() for text in (before, with_system))
        special = [token for token in special_tokens if token.strip()]
        openers = tuple(token for token in special if before.startswith(token) or with_system.startswith(token))
        return cls(start, openers, before, after.strip(), tuple(token for token in special if token in after))

    def is_in(self, text: str) -> bool:
        """Whether the text has been through the template. One that only mentions a special token has not."""
        text = text.lstrip().removeprefix(self.start_token).lstrip()
        if not self.after or self.after not in text:
            # The template's options may have opened the reply in another way.
            return text.startswith(self.openers) and sum(map(text.count, {*self.openers, *self.later})) > 1
        return bool(self.later) or (bool(self.before) and self.before in text) or text.startswith(self.openers)
