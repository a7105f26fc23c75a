"""What stands beside a value: a currency, a scale word such as `million`, a unit, or the noun that is counted."""

import re
from collections import Counter
from typing import NamedTuple

from rlkit.rewards.numerals import CURRENCY, DECIMAL, read_number
from rlkit.rewards.symbols import TEXT_COMMAND

_MAX_LENGTH = 300
# Between two commas stand the spellings of one unit. In `_METRIC` the first is the symbol, which takes a prefix.
_METRIC = "m meter metre,g gram gramme,L liter litre,s second,J joule,W watt,V volt,A ampere amp,N newton,Hz hertz,"
_METRIC += "Pa pascal,mol mole,Ω ohm,cal calorie,eV electronvolt,B byte,b bit"
_PREFIXES = {"": "", "n": "nano", "μ": "micro", "m": "milli", "c": "centi", "k": "kilo", "M": "mega", "G": "giga"}
_OTHER = (
    "L l,mL ml,kg kilo,kB KB,s sec,minute min,hour hr h,day,week wk,month,year yr,inch inches,foot feet ft,yard yd,"
    "mile mi,pound lb £ gbp,ounce oz,ton,tonne,gallon gal,quart qt,pint,cup,tablespoon tbsp,teaspoon tsp,acre,"
    "hectare ha,degree deg °,radian rad,kelvin K,coulomb C,farad F,dollar usd $,cent ¢,euro eur €,yen jpy ¥,"
    "rupee rs inr ₹,pixel px,page pp,horsepower hp,am,pm,bc bce,ad ce,nautical,th st nd rd,%"
)
_MEASURES = {
    spelling: prefix + symbol
    for symbol, *names in map(str.split, _METRIC.split(","))
    for prefix, word in _PREFIXES.items()
    for spelling in (prefix + symbol, *(word + name for name in names))
} | {spelling: names[0] for names in map(str.split, _OTHER.split(",")) for spelling in names}
_MONEY = {"dollar", "cent", "euro", "yen", "rupee"}
_PERIODS = {"day", "week", "month", "year"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7, "bn": 10**9}
_SCALES |= {f"{stem}illion": 1000**power for power, stem in enumerate(["m", "b", "tr", "quadr"], start=2)}
_SCALES |= {"millón": 10**6, "millone": 10**6, "millionen": 10**6, "milliard": 10**9}
_SCALES |= {"mio": 10**6, "milliarden": 10**9, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_IRREGULAR = {"people": "person", "children": "child", "men": "man", "women": "woman", "teeth": "tooth"}
_IRREGULAR |= {"leaves": "leaf", "loaves": "loaf", "shelves": "shelf", "mice": "mouse", "geese": "goose"}
_OPPOSITES = [{"more", "fewer"}, {"more", "less"}, {"left", "right"}, {"before", "after"}]
_RESPELLED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (TEXT_COMMAND, r" \1"),
        (r"\\mu *+", "μ"),
        (r"\\Omega ?", "Ω"),
        (r"(?i)(?<![a-z])([ap])\.? ?m\b\.?", r"\1m"),
        (r"\b([AB])\.([DC])\b\.?", r"\1\2"),
        (r"(?:°|degrees?) *+C\b|(?:(?:°|degrees?) *+)?\b(?i:celsius|centigrade)", " degree celsius"),
        (r"(?:°|degrees?) *+F\b|(?:(?:°|degrees?) *+)?\b(?i:fahrenheit)", " degree fahrenheit"),
        (r"(?i)\bmph\b", " mile/hour"),
        (r"(?i)\bk(?:m|p|mp)h\b", " km/hour"),
        (r"\bin(?= *+(?:$|[\^/]))", " inch"),
        (r"(?<=m)([23])\b", r"^\1"),
        (r"([百千万亿])", r" \1 "),
    ]
]
_SYMBOL = rf"(?:[^\W\d_]++|[/°%¢]|{CURRENCY})"
_TOKEN = re.compile(rf"({_SYMBOL})(?: *+\^\{{?(-?\d)\}}?)?")
_PHRASE = re.compile(rf"[ (]*+(?={_SYMBOL})(?:{_SYMBOL}(?: *+\^\{{?-?\d\}}?)?|[ ().'*·⋅]|\\cdot|(?<=\w)-(?=\w))++")
_VALUE_END = re.compile(r"(?:(?<=[\d})%])|(?<=\\pi))(?=[^\d.,^_}])")
_CURRENCY_FIRST = re.compile(
    rf"((?:[^=$]*+= *+)?-?)({CURRENCY}|(?:Rs\.?|USD|EUR|INR|GBP|JPY|CNY|CHF|CAD|AUD)) ?(-?[\d.\\][^$]*+)"
)
_SHORT_SCALE = re.compile(r"(?<=\d) ?([kKMB])\b")
_FUNCTION = re.compile(r"(?:pi|sqrt|(?:arc)?(?:sin|cos|tan)h?|ln|log|exp|mod|[ei]|d[a-z](?<!dm))")
# These end a unit, and say nothing about it.
_FILLERS = re.compile(
    r"a|an|the|each|every|in|of|on|at|to|for|from|by|with|and|or|but|so|as|if|is|are|was|were|it|that|which|because"
    r"|since|left|total|altogether|overall|now|more|remain\w*+|after|before|when|will|would|can|has|have|units?"
)
# After these the number is a different one.
_ALTERED = re.compile(
    r"\band (?:a|one|two|three) (?:half|third|quarter)|\bbelow zero|^ *+(?:half$|halves|mil\b)"
    r"|^ *+(?:(?:third|fourth|fifth|eighth|tenth|hundredth|thousandth)(?:s|$)|squared|cubed|factorial)"
)


class Unit(NamedTuple):
    scale: int
    powers: dict[str, int]  # of the units that have several spellings: m/s is {"m": 1, "s": -1}
    words: frozenset[str]  # the stems of all others
    last_word: str  # it may be a filler, such as `more`, which counts only against its opposite
    altered: str


def split_unit(text: str, *, touching: bool = False) -> tuple[str, str]:
    """`$4 million` gives `4` and `million $`. The m of `2m` is a variable, unless `touching` makes it a unit."""
    if len(text) > _MAX_LENGTH:
        return text, ""
    if money := _CURRENCY_FIRST.fullmatch(text):
        names = {"k": " thousand", "m": " million", "b": " billion"}
        amount = _SHORT_SCALE.sub(lambda letter: names[letter[1].lower()], money[3])
        value, unit = split_unit(money[1] + amount)
        return value, f"{money[2]} {unit}"
    for end in _VALUE_END.finditer(text):
        value, rest = text[: end.start()], text[end.start() :]
        is_closed = sum(map(value.count, "([{")) == sum(map(value.count, ")]}"))
        if is_closed and _is_unit(value, rest, touching):
            return value.strip(), _respelled(rest)
    return text, ""


def read_unit(text: str) -> Unit:
    """The meaning of a unit that `split_unit` has given."""
    scale, powers, words = 1, Counter[str](), set[str]()
    sign, power, last, word = 1, 1, None, ""
    tokens = _TOKEN.findall(text)
    for (token, exponent), (following, _) in zip(tokens, [*tokens[1:], ("", "")], strict=False):
        word = token.casefold()
        if word in ("/", "per") or (token in ("a", "an", "each", "every") and _measure(following)):
            sign = -1
        elif word in ("square", "sq", "cubic", "cu"):
            power = 2 if word.startswith("s") else 3
        elif word in ("squared", "cubed") and last:
            powers[last] *= 2 if word == "squared" else 3
        elif sign == 1 and _singular(word) in _SCALES:
            scale *= _SCALES[_singular(word)]
        elif measure := _measure(token):
            # `$5 dollars` names its currency twice.
            powers[measure] = sign * power * int(exponent or 1) + (0 if measure in _MONEY else powers[measure])
            power, last = 1, measure
        elif word in ("more", "total", "in") and _measure(following) and not (powers or words):
            continue  # `7 more hours`
        elif _FILLERS.fullmatch(word):
            break
        else:
            words.add(_singular(word).rstrip("eiy") + exponent)
    altered = _ALTERED.search(text.casefold())
    return Unit(scale, dict(powers), frozenset(words), word, altered[0].strip() if altered else "")


def units_agree(first: Unit, second: Unit) -> bool:
    """Whether neither contradicts the other. Scales are not compared, since they belong to the value."""
    if first.altered != second.altered or {first.last_word, second.last_word} in _OPPOSITES:
        return False
    if not ((first.powers or first.words) and (second.powers or second.words)):
        return True
    if not (first.words <= second.words or second.words <= first.words):
        return False
    shorter, longer = sorted((first.powers, second.powers), key=len)
    rates = {name for name, power in longer.items() if name not in shorter and power < 0}
    # `$18` can be short for `$18 an hour`, and `7 hours` for `7 hours a day`. But `60 miles` is no speed.
    if min(shorter.values(), default=1) > 0 and (shorter.keys() <= _MONEY or rates <= _PERIODS):
        longer = {name: power for name, power in longer.items() if name not in rates}
    return shorter == longer


def _is_unit(value: str, rest: str, touching: bool) -> bool:
    """Letters after a value can also be variables, so this asks for a sign that they are not."""
    phrase = _respelled(rest)
    if not _PHRASE.fullmatch(phrase) or phrase.startswith("%"):
        return False
    words = [token for token, _ in _TOKEN.findall(phrase) if token != "/"]
    if not words or _FUNCTION.fullmatch(words[0]):
        return False
    if re.match(r" *+(?:\\(?:text|mathrm|mbox)|°)| [A-Za-z][-'][a-z]{3}", rest):
        return True
    first, is_apart, bare = words[0], rest[0] == " ", value.rpartition("=")[2].strip()
    if len(first) == 1 and first.isalpha() and first < "\u0400":  # Latin or Greek
        is_decimal = bool(re.fullmatch(rf"-?{DECIMAL}", bare) or (read_number(bare) and "/" in rest))
        is_known = all(_measure(word) or len(word) > 1 for word in words) and first not in "bB"
        is_product = re.match(r"\w \w$", phrase)  # `2 m g`
        return is_known and is_decimal and not is_product and (is_apart or touching or "/" in rest)
    if _measure(first) or _singular(first.casefold()) in _SCALES or first >= "\u0400":
        return "(" not in rest[:1]
    is_amount = bool(read_number(bare) or re.fullmatch(r"[\d:]++", bare))
    is_short_word = bool(_FILLERS.fullmatch(first)) or first in ("sq", "cu") or (is_amount and not first.islower())
    return is_apart and (len(first) > (2 if is_amount else 3) or is_short_word)


def _respelled(unit: str) -> str:
    for pattern, replacement in _RESPELLED:
        unit = pattern.sub(replacement, unit)
    return unit.strip()


def _measure(token: str) -> str | None:
    """Case tells `mW` from `MW`, and is otherwise ignored. Only names and symbols of several letters have plurals."""
    forms = [token, *([token.casefold(), _singular(token.casefold())] if len(token) > 1 else [])]
    return next((_MEASURES[form] for form in forms if form in _MEASURES), None)


def _singular(word: str) -> str:
    return _IRREGULAR.get(word) or re.sub(r"(?<=[sxh])es$|(?<=.[^s])s$", "", re.sub("(?<=..)ies$", "y", word))
