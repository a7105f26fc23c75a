"""Answers that differ from the gold only in a symbol, a case, a base, a unit or a word."""

import datetime
import itertools
import random

import pytest

from rlkit.rewards import accuracy

MARKS = ["#### {}", "\\boxed{{{}}}", "<answer>{}</answer>", "The answer is {}."]
# A gold, the answers that are right, and those that are wrong.
MATHS = [
    (r"5\sqrt{2}", ["5√2", "√50", "5√(1+1)"], ["5√3", "5", "2", "52"]),
    ("5√2", [r"5\sqrt{2}"], ["5"]),
    (r"\sqrt{12}", ["√12", "2√3"], ["√1 2"]),
    (r"\sqrt{x+1}", ["√(x+1)"], ["√x+1"]),
    ("2", ["∛8", "２"], ["2²", "2π", "2½", "2ab", "2k", "B2", "2 and a half", "2 thirds", "negative 2", "2 squared"]),
    ("x^2+1", ["x²+1", "1 + 𝑥²"], ["x³+1", "X²+1"]),
    ("1.5", ["1½", "3⁄2", "3÷2"], ["1¼", "1.5.0"]),
    (r"\frac{\pi}{2}", ["π/2", "½π"], ["π", "2"]),
    (r"x \le 3", ["x ≤ 3"], ["x ≥ 3", "x < 3"]),
    (r"(-\infty, 1) \cup (2, \infty)", ["(−∞, 1) ∪ (2, ∞)"], ["(−∞, 1)"]),
    (r"2\theta", ["2θ"], [r"2\Theta", "2"]),
    ("θ", [r"\theta"], [r"\Theta", "Θ"]),
    ("5 kΩ", [r"5\,\text{k}\Omega", "5"], ["5 Ω"]),
    ("7 horses", ["7 horse"], ["7 houses"]),
    ("a_1 + a_2", ["a₂ + a₁"], ["a₁ + a₃", "A₁ + A₂"]),
    ("-5", ["–5", "negative 5"], ["5"]),
    ("2r", ["r + r"], ["2R", "2"]),
    ("2R", ["R + R"], ["2r"]),
    ("n", ["n"], ["N"]),
    (r"\omega t", [r"t\omega"], [r"\Omega t", r"\omega T"]),
    ("xy", ["yx"], ["XY"]),
    ("2ab", ["2ba"], ["2", "2aB"]),
    ("101_2", ["101_{2}", "101₂", "101 (base 2)"], ["101", "101_3", "5", "101_{10}"]),
    ("101", ["101_{10}"], ["101_2", "101₂", "0b101", "101 base 2"]),
    (r"52_{\text{eight}}", ["52_8"], ["52", r"52_{\text{nine}}"]),
    (r"(30^\circ, 60^\circ)", ["(30, 60)"], ["(60°, 30°)"]),
    (r"137 \frac{1}{2}", ["137.5", "137 1/2", "137½"], ["68.5"]),
    ("2 m g", ["2gm"], ["2"]),
    ("4K", [], ["K4", "4k"]),
    (r"\text{red}, \text{blue}", [r"\text{blue}, \text{red}"], [r"\text{red}"]),
    ("2A3_{16}", ["2A3₁₆"], ["3A2_{16}", "2A3"]),
    ("0x1F", ["0x1f"], ["0xF1", "0"]),
    ("4 million", ["4,000,000", "4000 thousand", "4 million people", "4e6"], ["4", "4 billion", "4 thousand"]),
    ("2500000", ["2.5 million", "$2.5M", r"2.5\text{ million}", "250万"], ["2.5", "2.5 billion"]),
    (
        "4",
        ["4 eggs", "$4", "4 km/h", "4°C", "4cm", "4 N", "4个", "4 TB", "4 T-shirts"],
        ["4 million", "$4k", "4 hundred", "4 dozen"],
    ),
    ("7 minutes", ["7", "7 min", r"7\text{ Minutes}", "7 minutes in all"], ["7 hours", "7 s", "$7", "7%", "8 minutes"]),
    (r"18\text{ m}", ["18 meters", "18m", "18 m"], ["18 m/s", "18 km", "18 m²", "18 miles", "18 square meters"]),
    (r"12 \text{ cm}^2", ["12 square centimetres", "12 cm²", "12 sq cm"], ["12 cm", "12 cm^3", "12 m^2"]),
    ("60 mph", ["60 miles per hour", "60 miles an hour", "60 mi/h"], ["60 km/h", "60 miles"]),
    ("9.8 m/s^2", [r"9.8\,\mathrm{m}\,\mathrm{s}^{-2}", "9.8"], ["9.8 m/s"]),
    ("5 mW", ["5 milliwatts"], ["5 MW"]),
    ("$18", ["18", "18 dollars", "$18 per day", "18 USD"], ["€18", "18 cents", "18 euros", "18 kg"]),
    ("20°C", ["20", "20 degrees Celsius", r"20^\circ\text{C}", "20℃"], ["20°F", "20 K"]),
    (r"90^\circ", ["90", "90°", "90 degrees"], ["90 radians"]),
    ("18 apples", ["18 red apples", "18 apples left"], ["18 oranges"]),
    ("5 km north", ["5 km"], ["5 km south"]),
    ("500 BC", ["500 BCE"], ["500 AD"]),
    ("25%", ["25 percent", "0.25"], ["25 kg"]),
    (r"2\sqrt{3}\text{ cm}", [r"\sqrt{12}", "2√3 cm"], [r"2\sqrt{3}\text{ m}", "2√3 km"]),
    (r"\frac{1}{2}\text{ hour}", ["0.5 hours"], ["0.5 minutes"]),
    ("5:00 pm", ["17:00", "5 p.m.", "5:00 PM"], ["5 am", "17:30", "5:00 a.m."]),
    ("2 hours 30 minutes", ["2 Hours 30 Minutes"], ["2", "30", "2 hours", "2 hours 15 minutes"]),
    ("2", ["2 hours"], ["2 hours 30 minutes", "2 hours and 30 minutes"]),
    ("2024-03-05", ["March 5, 2024", "5th March 2024", "2024/03/05"], ["2024-05-03", "2016", "2024", "May 3, 2024"]),
    ("March 5, 2024", ["2024-03-05"], ["April 5, 2024", "2024", "5, 2024"]),
    ("5 March", ["5 march"], ["5 May", "5"]),
    ("2016", ["2016"], ["2024-03-05", "March 2016 or 2017"]),
    ("03/05/2024", [], ["05/03/2024", "06/10/2024", "3/10120"]),
    ("2024-03-05T14:30:00", [], ["2024-03-05T07:15:00", "2024-03-05"]),
    ("1.2.3", ["v1.2.3"], ["1.3.2", "1.2", "1.2.30", "1.2.3.4", "0.36"]),
    ("192.168.0.1", [], ["192.168.1.0"]),
    ("555-1234", ["555 - 1234"], ["-679", "556-1235", "1234"]),
    ("(555) 123-4567", ["(555)123-4567"], ["(123) 555-4567", "63698"]),
    ("10-20", ["10–20"], ["-10", "20-30", "20"]),
    ("3 1 2", [], ["1 2 3", "6", "312"]),
    ("02134", [], ["2134"]),
    ("007", [], ["7"]),
    ("5", [], ["5 March 2024", "more than 5", "5 km 300 m"]),
    ("073", ["73"], ["37"]),
    ("B12", ["b12"], ["12B", "12", "A12"]),
    ("A1B2", [], ["A2B1", "2AB"]),
    ("AB-123", [], ["BA-123", "-123"]),
    ("Apollo 11", ["apollo 11"], ["11", "Gemini 11"]),
    ("10 Downing Street", [], ["10", "10 Baker Street"]),
    ("2 and 9", ["9, 2", "9 and 2"], ["2", "9"]),
    ("x < 1 or x > 5", ["x > 5 or x < 1"], ["x < 1 and x > 5", "1, 5"]),
    ("[3, 1, 2]", ["[3,1,2]"], ["[1, 2, 3]"]),
    ("sqrt(2)", [r"\sqrt{2}"], ["2"]),
    ("She makes $18.", ["18"], ["17"]),
    ("about 18", ["18"], ["17"]),
    (r"33\frac{1}{3}\%", ["33 1/3%", "1/3"], ["33%"]),
    ("5 hours", ["5 more hours", "5 in hours"], ["5 more days", "5 total minutes", "5 in weeks", "5 to 6 hours"]),
    ("3 people", ["3 persons"], ["3 children"]),
    ("20 more", ["20"], ["20 fewer"]),
    ("USD 5", ["$5"], ["CAD 5", "GBP 5"]),
    ("6", [r"\mathbf{6}"], [r"6\mathbf{v}"]),
    (r"110_{\text{2}}", ["(110)_2"], ["110", "(110)_3"]),
    ("March 5", ["5 March", "March 5th"], ["May 5", "March 15", "5"]),
]
LABELS = [
    ("spam", ["Spam", "SPAM", r"\text{spam}", "**spam**", '"spam"'], ["ham", "maps", "spammy", "spam filter"]),
    ("not spam", ["Not spam", "not_spam"], ["spam"]),
    ("card_not_working", [r"card\_not\_working", "card not working"], ["card_working", "not_working"]),
    ("LABEL_1", ["label_1"], ["LABEL_10", "LABEL_0", "1"]),
    ("class 2", ["Class 2"], ["2", "class 3", "grade 2"]),
    ("positive", [], ["very positive", "non-positive", "negative"]),
    ("very positive", [], ["positive"]),
    ("New York", ["new  york"], ["York", "New York City"]),
    ("Sci/Tech", ["Sci / Tech"], ["Tech", "Tech/Sci"]),
    ("rock and roll", [], ["rock", "roll and rock"]),
    ("no", ["No"], ["on", "yes", "not"]),
    ("on", [], ["no"]),
    ("US", [], ["SU"]),
    ("C++", ["c++"], ["C", "C#"]),
    ("A-", [], ["A", "A+"]),
    ("<=50K", [], [">50K"]),
    ("垃圾邮件", [], ["非垃圾邮件", "正常邮件"]),
    ("是", [], ["不是", "否"]),
    ("θετικό", ["Θετικό"], ["αρνητικό"]),
    ("спам", ["Спам"], ["не спам"]),
    ("नमस्ते", [], ["नमस"]),
    ("négatif", ["NÉGATIF", "ne\u0301gatif"], ["positif"]),
    ("👍", [], ["👎"]),
    ("H2O", ["H₂O"], ["HO2", "2HO"]),
    ("true", ["True"], ["false", "1"]),
]


def score(completion, gold):
    [reward] = accuracy(completions=[completion], solution=[gold])
    return reward


@pytest.mark.parametrize(("gold", "right", "wrong"), MATHS + LABELS, ids=[ascii(row[0]) for row in MATHS + LABELS])
def test_only_right_answers_are_paid_in_every_mark(gold, right, wrong):
    expected = dict.fromkeys([gold, *right], 1) | dict.fromkeys(wrong, 0)
    texts = {mark.format(answer): reward for mark in MARKS for answer, reward in expected.items()}
    assert [text for text, reward in texts.items() if score(text, gold) != reward] == []


@pytest.mark.parametrize("gold", [row[0] for row in LABELS], ids=ascii)
def test_a_label_needs_no_mark_and_may_be_marked_in_the_gold(gold):
    for solution in (gold, f"It asks for 20 dollars.\n#### {gold}", f"So $\\boxed{{\\text{{{gold}}}}}$."):
        texts = [gold, f" {gold}.\n", f"Label: {gold}", f"not {gold}", f"{gold} or other", "other", ""]
        assert accuracy(texts, [solution] * 7) == [1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        "This is spam.",
        "Sure! It's clearly **spam**.",
        "I would classify this email as spam.",
        "Spam, because it asks for money or gifts.",
        "Spam, not ham.",
        "Spam. The sender asks for a password.",
        "The sender asks for a password.\n\nspam",
        "It is odd. So it is spam.",
        "It is not ham, so the answer is spam.",
        "Ham? Let me see.\n**Answer:**\nspam",
        "The final answer is $\\boxed{\\text{spam}}$. I hope it is correct.",
        "<think>ham</think>spam",
        "```\nspam\n```",
        "Final Answer: The final answer is $\\boxed{spam}$. I hope it is correct.",
        "Since it has no sender and asks for money it is $\\boxed{\\text{spam}}$",
        "It is neither a bill nor a reply, and the answer is \\boxed{spam}.",
    ],
)
def test_a_label_in_a_sentence(text):
    assert [score(text, "spam"), score(text, "ham")] == [1, 0]


@pytest.mark.parametrize(
    "form",
    [
        *["{} or {}", "{}, {}", "{} {}", "{}/{}", "{} and {}", "{}\n{}", "{}. {}.", "{} ({})", "- {}\n- {}", "{}? {}?"],
        *["It is {} or {}.", "It is either {} or it is {}.", "It is {}. It is {}.", "It is {}, or maybe {}."],
        *["{}. Wait, I would rather say {} here.", "Answer: {}. Or {}.", "Answer: {}\nAnswer: {}", "#### {}\n#### {}"],
        *["\\boxed{{{}}} or {}", "{} or \\boxed{{{}}}", "\\boxed{{{}}}\\boxed{{{}}}", "<answer>{}\n{}</answer>"],
        *["Neither {} nor {}", "not {}", "It is not {}.", "It isn't {}.", "I don't think it is {}.", "It can't be {}."],
        *["Nothing here is {}.", "It is false that this is {}.", "{} as well as {}", "It is as much {} as {}"],
        *["I doubt the answer is {}.", "Is it {}?", "It is not \\boxed{{{}}}.", "{} is the wrong label.", "<think>{}"],
    ],
)
def test_a_hedged_or_denied_label_earns_nothing(form):
    text = form.format("spam", "ham")
    assert [score(text, "spam"), score(text, "ham")] == [0, 0]


@pytest.mark.parametrize("labels", [("spam", "ham"), ("yes", "no")])
def test_no_two_statements_earn_two_labels(labels):
    forms = ["{}", "It is {}", "I see it as {}", "Verdict: {}", "I bet on {}", "{} is the label", "Answer: {}"]
    joints = [" ", ", ", "; ", ". ", "\n", ": ", " - ", " because ", " as ", " so ", ". So ", ", but ", ", which "]
    texts = ["".join(parts).format(*labels) for parts in itertools.product(forms, joints, forms)]
    assert [text for text in texts if accuracy([text, text], labels) == [1, 1]] == []


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        ("Yes, it is.", "yes", 1),
        ("Yes. It is prime.", "yes", 1),
        ("No, it is not true.", "no", 1),
        ("Yes, it is false.", "yes", 0),
        ("Paris, which is in France.", "Paris", 1),
        ("She eats 7 dozen eggs.", "84/12 = 7 dozen\n#### 7", 1),
        (r"\boxed{7 \text{ dozen}}", "84/12 = 7 dozen\n#### 7", 1),
        ("#### 7 million", "84/12 = 7 dozen\n#### 7", 0),
        ("#### 84", "84/12 = 7 dozen\n#### 7", 0),
        ("It rose from 5 to 6.", "6", 1),
        ("False", False, 1),
        ("7", ["7"], 1),
        ("The answer is St. Louis.", "St. Louis", 1),
        ("N/A", r"\text{N/A}", 1),
        ("The answer is (B).", "b", 1),
        ("It was signed on 2024-03-05.", "2024-03-05", 1),
        ("It takes 7 minutes to walk there.", "7 minutes", 1),
        ("It takes 7 hours to walk there.", "7 minutes", 0),
        (r"It takes $\boxed{7}$ hours.", "7 minutes", 0),
        (r"So \boxed{4} million live there.", "4 million", 1),
        (r"So \boxed{4} million live there.", "4", 1),
        ("So 4 million live there.", "4", 0),
        ("It is 3 billion or 4 million.", "4 million", 0),
        ("It is 7 hours or 7 minutes.", "7 minutes", 0),
        ("So the side is 5√2 long.", r"5\sqrt{2}", 1),
        ("The rope is 18m long.", "18", 1),
        ("It is vitamin B12.", "2", 0),
        ("It came out in 1.2.3", "0.3", 0),
        ("It is 101_2.", "2", 0),
        (r"\boxed{0}\boxed{0}\boxed{1}", r"\boxed{1}\boxed{0}\boxed{0}", 0),
        (r"\boxed{x>1} or \boxed{x<5}", r"x>1 \text{ and } x<5", 0),
        (r"\boxed{x>1} and \boxed{x<5}", r"x>1 \text{ and } x<5", 1),
        (r"\boxed{2 \text{ m}, 9 \text{ m}}", r"2\text{ cm}, 9\text{ cm}", 0),
        (r"\boxed{9, 2}", r"2\text{ cm}, 9\text{ cm}", 1),
    ],
)
def test_units_and_labels_in_prose(completion, gold, reward):
    assert score(completion, gold) == reward


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m-%d-%y", "%d.%m.%Y", "%B %d, %Y", "%Y-%m", "%Y-%m-%d %H:%M"]
)
def test_a_date_matches_only_itself(form):
    rng = random.Random(form)
    dates = {f"{datetime.datetime(rng.choice([2023, 2024]), *rng.choices(range(1, 4), k=3)):{form}}" for _ in range(20)}
    for gold in dates:
        assert [date for date in dates if score(f"#### {date}", gold)] == [gold]


@pytest.mark.parametrize(
    "piece",
    ["spam ", "answer: ", "a ", "is ", ". ", "\n", "#### ", "√(", "²", "1 m ", "1 hour ", "A", "_", ","],
    ids=ascii,
)
def test_a_very_long_repetition_earns_nothing(piece):
    run_on = piece * (50_000 // len(piece))
    for gold in ("spam", "7 minutes", "x < 1 or x > 5"):
        assert accuracy([run_on, f"\\boxed{{2{run_on}3}}"], [gold] * 2) == [0, 0]
