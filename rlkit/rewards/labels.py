"""Gold answers that are compared as text: labels, names, dates and codes, which arithmetic would garble."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from rlkit.rewards.compound import CLOCK
from rlkit.rewards.extraction import DOUBT, MIXED_UNITS, MONTH, normalize
from rlkit.rewards.marks import with_marks_replaced
from rlkit.rewards.numerals import CURRENCY, read_number
from rlkit.rewards.symbols import TEXT_COMMAND, standard_form
from rlkit.rewards.units import split_unit

MOST_WORDS = 12
_GOLD = "\ue000"  # A private-use character, which stands in for the gold while the text around it is read.

_TEXT_COMMAND = re.compile(TEXT_COMMAND)
_DIGIT_BOXES = re.compile(r"(?:\\boxed\{\d\}){2,}+")
_LOOKALIKES = str.maketrans("\u2010\u2011\u2012\u2013\u2212\u2018\u2019“”。", "-----''\"\".")
_WRAPPED = re.compile(r"""\$([^$]++)\$|\*\*(.+)\*\*|"([^"]++)"|'([^']++)'|`([^`]++)`""")

_DAY = re.compile(rf"\d\d?(?:st|nd|rd|th)? (?:of )?{MONTH}")
_DIGIT_GROUPS = re.compile(rf"(?=.*?\d(?:\)? ?- ?{CURRENCY}?\d|\)? \d|([./])\d++\1\d))(?:[\d ().+/:TZ%-]|{CURRENCY})++")
# Some competitions write every answer with three digits, so `073` stays a number.
_ZERO_PADDED = re.compile(r"00\d|0\d{3,}+|0\d/\d++|\d++/0\d")
_CODE = re.compile(
    r"(?=.*?(?:[A-Za-z]\d|\d[A-Z]{2}|[A-Z][A-Z]-\d|[A-Z]-\d\d|[A-Za-z]{2}_\w|\d_\d{3}))[\w.#:/-]++"
    r"|[A-Za-z]{1,2}[-+#]++|[A-Za-z]{2}-[A-Za-z]{2}|(?!x?y?z?$)(?=..)[A-Za-z]++(?: [A-Za-z]++)*+"
)
_ALGEBRA = re.compile(r"[\\^={}]|[\w)] ?[+*<>] ?[\w(]|(?<![A-Za-z])(?:sqrt|sin|cos|tan|ln|log|exp) ?(?:[(\d]|[a-z]\b)")
_WORD = re.compile(r"(?<![^\W_])(?!(?:and|inf)\b)[^\W\d_]{3}|[^\W\d_\x00-\u03ff]|[A-Za-z]{2}(?<!pi)(?<!or)(?<!nd) \d")
_GREEK_WORD = re.compile("[\u0386-\u03ce]{3}")
_SENTENCE = re.compile(
    r"(?i)^(?:about|approximately|around|roughly|exactly) |\b(?:is|are|was|were|has|have|equals|makes|gives)\b"
    r"|(?: \S++){2}(?<=\.)$|(?: \S++){6}"
)

_DECLARING = re.compile(r"\b(?:(?:final|correct) )?answer(?: ?:| (?:is|would be|must be)\b:?)|^a:")
_BREAK = re.compile(r"(?<=[.!?])\s|\n")
_MARKUP = re.compile(r"```\w*+(?=\n)|[*`\"$#]|\\[()\[\]]|</?answer>|(?<!\w)_++|(?<=\ue000)_++(?!\w)|^ *+[-•] ", re.M)
_BRACKETED = re.compile("|".join(re.escape(f"{left}{_GOLD}{right}") for left, right in ("()", "[]", "{}", "''")))
_FILLER = r"(?:(?:an?|the|clearly|definitely|indeed|most|likely|probably|so|therefore|thus|hence|version)\b[ ,]*+)*+"
_LINK = r"(?:\b(?:is|are|was|were|be|as|at|in|on)\b|'s|:)"
_LEAD_IN = re.compile(rf"(?:^|{_LINK})\s*+{_FILLER}$")
_TAIL = re.compile(
    r"[\s.!,;]*+$|,? ++is (?:the|my|correct|right)\b"
    r"|(?:[,;:]| -| ?—) *+(?:not|it|this|that|they|he|she|there|the|i|we)\b"
)
# A clause that only gives a reason or a detail. It ends at `so`, or with the sentence.
_ASIDE = re.compile(
    r"(?<=[^\s,])(?:,? (?:because|since|which|as (?:it|the|this|there|they))|, as(?! well))\b(?:(?! so\b).)*+"
)
_NEGATION = (
    rf"n't|\b(?:not?|never|cannot|n?either|nor|if|whether|doubt|unlikely|wrong|incorrect|opposite|may|{DOUBT})\b"
)
_DENIAL = re.compile(rf"{_NEGATION}|\b(?:and|nothing|none|false|as (?:much|well))\b")
# Before a mark or `the answer is`, only the nearest words count: `it is not \boxed{...}`, `ham and \boxed{...}`.
_DISOWNED = re.compile(
    rf"(?:(?:{_NEGATION})(?: (?:that|it|this|is|be|an?|the|really|also))*+|\band"
    r"|(?:(?:n't|not) (?:think|believe)|doubt)[^,;]*+)[ ,]*+$"
)
_SECOND_THOUGHT = re.compile(
    r"^\W*+(?:or|and/or|no)\b|, or \w++\W*+$|\ue000 or\b|\bor \ue000"
    r"|\b(?:maybe|perhaps|possibly|alternatively|(?:could|might) (?:also )?be"
    r"|wait|actually|second thought|i mean|is (?:also|wrong|incorrect)|the wrong)\b"
)
_COURTESY = r"(?:sure|ok|okay|certainly|of course|thanks|thank you|done|correct|right|not|reasoning|explanation)\b"
_BARE = re.compile(rf"\W*+(?!{_COURTESY})\w[^\s:]*+(?: [^\s:]++)?\s*+")
_LAST_WORDS = rf" *+{_FILLER}(?!{_COURTESY})\w\S*+(?: \S++)?\s*+$"
_RIVAL = re.compile(rf"(?:\bis|'s|\b(?:label|class|category):) {_LAST_WORDS}")
_CLOSING_LABEL = re.compile(_LINK + _LAST_WORDS)
_OPPOSITES = {"yes": "no|false", "true": "no|false", "no": "yes|true", "false": "yes|true"}


def as_label(gold: str) -> str | None:
    """The gold without its markup and full stop. None if it is too long for a label."""
    label = _plain(gold).strip()
    if len(label.split()) > MOST_WORDS or len(label) > 20 * MOST_WORDS or "\n" in label:
        return None
    label = label.removesuffix(".")
    if wrapped := _WRAPPED.fullmatch(label):
        label = wrapped[wrapped.lastindex or 0]
    return " ".join(label.split()) or None


def is_text(gold: str) -> bool:
    """Whether a gold is text, even though it might be read as a number or a formula."""
    if not (label := as_label(gold)):
        return False
    formula = normalize(_TEXT_COMMAND.sub(r" \1", gold)).strip().removesuffix(".")
    value, unit = split_unit(formula)
    if _ZERO_PADDED.fullmatch(label) or _DAY.fullmatch(label) or re.fullmatch(MIXED_UNITS + r" ?\w*+", label):
        return True
    if read_number(value) or CLOCK.fullmatch(value):
        return bool(re.fullmatch(r"[A-Z][a-z]++(?: [A-Z][a-z]++)++", unit))  # `10 Downing Street`
    if _DIGIT_GROUPS.fullmatch(value) or (_TEXT_COMMAND.fullmatch(gold.strip()) and not _is_letter(label)):
        return True
    is_list = re.search(r"\}, ?\\text", gold)
    if _GREEK_WORD.search(label):
        return True
    if is_list or _ALGEBRA.search(normalize(_unescaped(gold))) or (unit and not _WORD.search(value)):
        return False
    if re.search(r"\d", label) and (_SENTENCE.search(gold.strip()) or re.match(r"[-$\d][^,]*+, ?[-$\d]", label)):
        return False
    return bool(_CODE.fullmatch(label) or _WORD.search(label))


def has_digit_boxes(text: str) -> bool:
    """Whether a text spells a number with a box for each digit."""
    return _DIGIT_BOXES.search(text) is not None


def joined_digit_boxes(text: str) -> str:
    return _DIGIT_BOXES.sub(lambda boxes: "\\boxed{" + re.sub(r"\D", "", boxes[0]) + "}", text)


def gives_label(text: str, label: str) -> bool:
    """Whether the text states the label, and nothing that looks like a second answer.

    The other labels are not known here, so the label must stand alone: `not spam` and `spam filter` are not `spam`.
    """
    sentences = _sentences(_spellings(label).sub(_GOLD, _plain(text).casefold().replace(_GOLD, "?")))
    if claims := [at for at, sentence in enumerate(sentences) if _declared(sentence)]:
        if not all(_declares_gold(sentences[at], label) for at in claims):
            return False
        rivals = [sentence for sentence in sentences[claims[0] :] if not _declared(sentence)]
    elif claims := [at for at in sorted({0, len(sentences) - 1}) if sentences and _states_gold(sentences[at], label)]:
        concludes = re.match(r"(?:so|therefore|thus|hence)\b", sentences[-1])
        # One text must not earn two labels, so the last sentence overrules the first, unless that is the label alone.
        last_decides = concludes or sentences[0].strip(".!") != _GOLD
        if last_decides and claims[-1] < len(sentences) - 1 and _ends_in_another(_CLOSING_LABEL, sentences[-1], label):
            return False
        rivals = [] if claims[0] and concludes else sentences
    else:
        return False
    later = [sentence for sentence in sentences[claims[0] + 1 :] if not _states_gold(sentence, label)]
    return not any(map(_SECOND_THOUGHT.search, later)) and not any(_is_rival(rival, label) for rival in rivals)


def _is_letter(text: str) -> bool:
    return len(text) == 1 and text.isalpha()


def _unescaped(text: str) -> str:
    return re.sub(r"\\(?=[_&#%$ ])", "", _TEXT_COMMAND.sub(r"\1", text))


def _plain(text: str) -> str:
    return standard_form(_unescaped(text)).translate(_LOOKALIKES)


@lru_cache(maxsize=1024)
def _spellings(label: str) -> re.Pattern[str]:
    """Spaces, hyphens and underscores between words are alike, and so are the usual ways to write a date."""
    forms = [label, *_dates(label)]
    if re.fullmatch(r"\d{1,3}(?: \d{3})++", label):
        forms += [label.replace(" ", separator) for separator in ("", ",")]
    patterns = []
    for form in forms:
        pieces = re.split(r"(?<=[^\W\d_])[ _-](?=[^\W_])|(?<=\d)[ _-](?=[^\W\d_])", form.casefold())
        spaced = (" *+".join(map(re.escape, re.findall(r"\w++(?: \w++)*+|\S", piece))) for piece in pieces)
        patterns.append("(?:[_-]| ++)".join(spaced))
    return re.compile(rf"(?<![a-z0-9\\<])(?<!</)(?:v(?=\d++\.))?(?:{'|'.join(patterns)})(?![a-z0-9])")


def _dates(label: str) -> list[str]:
    """Other spellings of a date, with or without its year. `03/05/2024` has none, since it can mean two days."""
    has_year = re.search(r"\d{4}", label)
    plain = re.sub(r",|(?<=\d)(?:st|nd|rd|th)\b", "", label if has_year else f"{label} 2000")  # a leap year
    for form in ("%Y-%m-%d", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y"):
        with suppress(ValueError):
            date = datetime.strptime(plain, form)
            ordinal = f"{date.day}{'th' if 3 < date.day < 21 else {1: 'st', 2: 'nd', 3: 'rd'}.get(date.day % 10, 'th')}"
            days = [
                written
                for month in (f"{date:%B}", f"{date:%b}")
                for day in (date.day, f"{date:%d}", ordinal)
                for written in (f"{month} {day}", f"{day} {month}")
            ]
            with_year = [f"{day}{comma} {date.year}" for day in days for comma in ("", ",")]
            return [f"{date:%Y-%m-%d}", f"{date:%Y/%m/%d}", *with_year] if has_year else days
    return []


def _sentences(text: str) -> list[str]:
    """Without markup, and with `answer:` in place of each mark."""
    text = re.sub(r"####([^#\n]*+)\n\s*+(?=####)", r"answer: \1\n", text)  # It is no heading, with nothing below it.
    text = with_marks_replaced(text, lambda content: f" answer: {' '.join(content.split())}\n")
    text = _BRACKETED.sub(_GOLD, _MARKUP.sub("", text))
    text = re.sub(r"(\banswer ?:|\banswer is\b:?)\s++", r"\1 ", text)
    sentences = (" ".join(sentence.split()) for sentence in _BREAK.split(text))
    return [s for s in sentences if s.strip(".!,;") and not re.fullmatch(rf"{_COURTESY}[.!:]", s)]


def _declared(sentence: str) -> list[str]:
    """What follows each `answer:` in a sentence."""
    return [part for part in _DECLARING.split(sentence)[1:] if not re.fullmatch(rf"\s*+{_FILLER}[\s.]*+", part)]


def _declares_gold(sentence: str, label: str) -> bool:
    lead = _DECLARING.split(sentence)[0]
    return not _DISOWNED.search(lead[-100:]) and all(_states_gold(part, label) for part in _declared(sentence))


def _states_gold(sentence: str, label: str) -> bool:
    """Whether the sentence asserts the gold, and neither asks it nor takes it back."""
    if sentence.endswith("?") or _SECOND_THOUGHT.search(sentence.partition(_GOLD)[2]):
        return False
    lead, found, tail = _ASIDE.sub("", sentence.strip()).partition(_GOLD)
    goes_on = _TAIL.match(tail)
    if not (found and goes_on) or _ends_in_another(_CLOSING_LABEL, tail[goes_on.end() :], label):
        return False
    clause = re.split(r"[,;]|\b(?:so|but)\b", lead.rstrip(" ,"))[-1]
    return bool(_LEAD_IN.search(lead, max(0, len(lead) - 80)) and not _DENIAL.search(clause))


def _is_rival(sentence: str, label: str) -> bool:
    """A word or two on their own, or after `is`, can be another label."""
    if _states_gold(sentence, label):
        return False
    return bool(_BARE.fullmatch(sentence)) or _ends_in_another(_RIVAL, sentence, label)


def _ends_in_another(form: re.Pattern[str], sentence: str, label: str) -> bool:
    """Whether the last words can be another label. The rivals of `yes` are known, so `Yes, it is prime` has none."""
    ending = _ASIDE.sub("", sentence)[-100:]
    if opposite := _OPPOSITES.get(label.casefold()):
        return bool(re.search(rf"(?<!not )(?<!n't )\b(?:{opposite}|unknown|uncertain)(?: is\b|\W*+$)", ending))
    return bool(form.search(ending))
