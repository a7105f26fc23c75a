"""Multiple choice: the options, A to J, that a text chooses. More than one is a hedge.

Every search around a choice has a bounded reach, so the time stays linear in the length of the text.
"""

import re

from rlkit.rewards.extraction import DOUBT, normalize
from rlkit.rewards.marks import marked_answers, with_marks_replaced

_REACH = 200
_MARKUP = re.compile(r"\\(?:text[a-z]*+|math[a-z]++|mbox|bf|rm)\b|\\[()\[\]]|[{}$]")
_SET_APART = re.compile(r"(?<![\w\\])(?:\*\*?|[\[(\"`]) *+([A-J]) *+(?:\*\*?|[\])\"`])")
_ALONE = re.compile(r"\s*+\(? *+([A-Ja-j]) *+[).]?\s*+")

# A bare letter is an option only before punctuation or a linking word: not in `A fox`, `I think`, `B cells` or `C + 1`.
_ENDS = (
    r"(?=[ \t]*+(?:$|[,;:!?)]|\.(?!\w)|[\u2013\u2014]|(?:or|and|because|since|as|is|which|but)\b)| ++(?:\(|- ++\D\D))"
)
_STANDS = (
    r"(?!\)?,? (?:(?:is|are|seems) (?:also |clearly )?(?:wrong|incorrect|false|not)|isn't|cannot|can't|does ?n[o']t"
    r"|(?:is )?too (?:small|large|big|low|high|short|long))\b)"
)
_OPTION = rf"(?=\(?[A-J]{_ENDS}|\([a-j]\)|[a-j](?:\)|\.?[ \t]*+$))\(?(?P<letter>\w){_STANDS}"
_FILLER = r"[\s:*]*+(?:(?i:option|choice|letter|either|both|most|likely|probably|clearly|therefore)\b[\s:*]*+){0,3}"
_LABEL = (
    r"(?i:(?<!wrong )(?<!incorrect )\b(?:answer|(?:correct|right|best|final|my) (?:option|choice))"
    r"(?: ?:| (?:is|(?:would|must|should|could|might) (?:also )?be)\b| -|$))|^A:(?= *+\(?[A-J]\)?\.?$)"
)
# Each verb follows its subject or auxiliary directly, which leaves no room for a `not`.
_CUE = (
    r"(?i:\b(?:so|therefore|thus|hence|(?<=\w )is|it's|(?:would|will|must|should|has to) be"
    r"|(?:that|this|which|it|result|value) (?:matches|corresponds to)"
    r"|(?:I|we|so)(?:'d|'ll| would| will| must| should)? (?:choose|pick|select|go with))\b,?)"
)
_DECLARED = re.compile(rf"(?:{_LABEL}){_FILLER}{_OPTION}", re.MULTILINE)
_CONCLUDED = re.compile(
    rf"(?:(?:{_CUE}|^(?=\S)){_FILLER}(?=\(?\w[).!\s]*+\Z)"
    rf"|(?<![\w(])(?=\(?\w\)? is (?:the )?(?:correct|right|best|answer)\b)){_OPTION}",
    re.MULTILINE,
)
# An option that opens the text or a line, or follows a cue. As the subject of a verb, it is only being discussed.
_SINGLED_OUT = re.compile(
    rf"(?:\A\s*+|^(?i:option |choice )?(?=\(?[A-J][.):] )|{_CUE} (?:(?i:option|choice) |(?=\([A-J]\)))){_OPTION}"
    r"(?!\)?,? (?:is|was|has|can|could|may|might|must|should|would|seems|looks|says|fails|which|but)\b|\)?\?)",
    re.MULTILINE,
)
_DISOWNED = re.compile(
    r"(?:(?:\bnot|n't) (?:think|believe|say|sure)|\bdoubt|\b(?:if|whether))(?: (?:that|the|it|option|answer))*+ \Z"
    r"|\b(?:(?:wrong|incorrect) (?:answer|option|choice|one)|to (?:eliminate|exclude|reject|rule out)) \Z",
    re.IGNORECASE,
)
_RETRACTED = re.compile(
    r"\b(?:wait|no|actually|oops)\W++(?:no[,.!]|(?:that|this)(?:'s| is) (?:wrong|incorrect|not (?:right|correct)))",
    re.IGNORECASE,
)
# The text of a marked option can hold letters of its own: `both A and B`, `E. coli`.
_OPTION_TEXT = re.compile(
    r"(Answer: \(([A-J])\))[:,]? (?:[Bb]oth (?!\2)[A-J] and (?!\2)[A-J]|[A-J]\. [a-z]{3,}+)(?=\.|$)", re.MULTILINE
)

_NOT_AFTER = ["not", "nor", "than", "unlike", "vitamin", "hepatitis", "type", "group", "point", "compound", r"\d"]
_MENTION = re.compile(
    "(?:(?i:" + "".join(rf"(?<!{word} )" for word in _NOT_AFTER) + r")|(?<=\d )(?=\(?[A-J][).:] ))"
    r"(?!I,? (?:and )?I[IV]++\b)"
    rf"(?<![\w\\(])(?=\(?(?:[B-HJ](?!\w|[-.]\w)|[AI](?:{_ENDS}|/))|\([a-j]\)|(?<=\bor )[Ab-hj]\b|(?<=\band )A\b)"
    rf"\(?(?P<letter>\w){_STANDS}",
    re.MULTILINE,
)
_REASON = re.compile(r"\b(?:because|since|whereas|while)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\n|(?<=..)[.!]\s")
_LISTED_NEXT = re.compile(r".*+\n[\s*•-]*+(?=\(?[A-J](?:[.):]|$))", re.MULTILINE)
_DOUBTED = re.compile(rf"(?<![A-J)] )\b(?i:{DOUBT})\b(?:\W++\w++){{0,4}}?\W*?(?={_MENTION.pattern})", re.MULTILINE)
_COMPARED = re.compile(r"\b(?i:comparing|among|between|of) ((?:\(?[A-J]\)?,? )++and \(?[A-J]\)?), \Z")
_JOINED = re.compile(rf"\)?(?:[\s,/&]|\band\b)*+|.{{0,40}}\b{DOUBT}\b\W*+(?:\w++\W*+){{0,3}}", re.IGNORECASE)


def option_letter(text: str) -> str | None:
    """The letter of a text that is only an option, such as `C`, `(C)` or `\\text{(C)}`."""
    alone = _ALONE.fullmatch(_MARKUP.sub("", text))
    return alone[1] if alone else None


def chosen_options(text: str) -> set[str]:
    """The letters that the text gives as its answer, with those that it offers beside them."""
    text, marked = _plain(text)
    if choices := _stated(_DECLARED, text):
        choices += _stated(_CONCLUDED, text, choices[-1].end())
    else:
        text = "\n".join(marked) or text
        choices = _stated(_CONCLUDED, text)
    last = (choices or _stated(_SINGLED_OUT, text))[-1:]
    if not last or _RETRACTED.search(text, last[0].end()):
        return set()
    if not choices:
        return _mentioned(text)
    # A set, since a model that is caught in a loop makes one choice thousands of times.
    places = {_surroundings(text, choice) for choice in choices}
    return {choice["letter"].upper() for choice in choices}.union(
        *(_rivals(*place) for place in places), *(_mentioned(_REASON.split(mark)[0]) for mark in marked)
    )


def _stated(form: re.Pattern[str], text: str, start: int = 0) -> list[re.Match[str]]:
    """The choices of one form, less those in a clause such as `I doubt that it is C`."""
    choices = form.finditer(text, start)
    return [choice for choice in choices if not _DISOWNED.search(text, max(0, choice.start() - 40), choice.start())]


def _plain(text: str) -> tuple[str, list[str]]:
    """The text without markup and with `Answer:` in place of each mark, and the contents of the marks."""
    text = normalize(_SET_APART.sub(r"(\1)", text))
    marked = [_plain_mark(mark.text) for mark in marked_answers(text)]
    text = _MARKUP.sub("", with_marks_replaced(text, lambda content: f" Answer: {_plain_mark(content)}"))
    return _OPTION_TEXT.sub(r"\1", re.sub(r"[ \t\r]++", " ", text)), marked


def _plain_mark(content: str) -> str:
    letter = option_letter(content)
    return f"({letter.upper()})" if letter else _MARKUP.sub("", content).strip()


def _surroundings(text: str, choice: re.Match[str]) -> tuple[str, str, str]:
    start, end = choice.span()
    return text[max(0, start - _REACH) : start], choice["letter"], text[end : end + _REACH]


def _rivals(before: str, letter: str, after: str) -> set[str]:
    """Other options in the sentence of a choice, next to it in a list, or after words of doubt."""
    letters = _mentioned(_REASON.split(_SENTENCE_END.split(after)[0])[0])
    nearby = [
        _MENTION.match(after, lead.end()) for lead in (_LISTED_NEXT.match(after), *_DOUBTED.finditer(after)) if lead
    ]
    if not ((compared := _COMPARED.search(before)) and letter in compared[1]):
        nearby += [last for last in list(_MENTION.finditer(before))[-1:] if _JOINED.fullmatch(before, last.end())]
    return letters | {mention["letter"].upper() for mention in nearby if mention}


def _mentioned(text: str) -> set[str]:
    return {mention["letter"].upper() for mention in _MENTION.finditer(text)}
