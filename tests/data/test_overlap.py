"""Two of the six held-out prompts are also in training, however the two files spell them."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlkit.data.overlap import in_training
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from tests.kit.commands import write_recipe

TRAIN, HELD = range(8), range(6, 12)
ENVIRONMENTS = {
    "named": "def reset(self, level=0): return f' level {level}'",
    "looked up": "def reset(self, seed, **row): return f' level {row.get(\"level\")}'",
    "formatted": "def reset(self, **row): return ' level {level}'.format(**row)",
    "unread": "def reset(self, seed, **row): return str(seed)",
}


def chat(text, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]


@pytest.fixture
def prompts(tmp_path, tiny_llama):
    def prompts(train, held, reset=None, **settings):
        environment = reset and "game.py:Game"
        recipe = write_recipe(tmp_path, tiny_llama, environment=environment, max_turns=reset and 1, **settings)
        step = "def step(self, text): return '', 0.0, True"
        code = f"import rlkit\nclass Game(rlkit.TextEnvironment):\n    {ENVIRONMENTS.get(reset, '')}\n    {step}\n"
        (tmp_path / "game.py").write_text(code)
        for name, row, numbers in (("train", train, TRAIN), ("test", held, HELD)):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row(n) | {"n": n}) + "\n" for n in numbers))
        return prepare(load_recipe(recipe, [])).prompts

    return prompts


def plain(n):
    return {"prompt": f"q{n}"}


@pytest.mark.parametrize(
    ("train", "held", "reset"),
    [
        (lambda n: {"prompt": f"caf\xe9 {n}"}, lambda n: {"prompt": f"cafe\u0301  {n}"}, None),
        (lambda n: {"prompt": chat(f"q{n}", "be brief")}, lambda n: {"prompt": chat(f"q{n}")}, None),
        (lambda n: {"prompt": chat(f"q{n}")}, lambda n: {"prompt": chat(f"q{n}", "be brief")}, None),
        (lambda n: {"prompt": chat(f"q{n}", "be brief")}, lambda n: {"prompt": chat(f"q{n}", "be kind")}, None),
        (lambda n: {"prompt": chat(f"q{n}", f"you are {n}")}, lambda n: {"prompt": chat(f"q{n}")}, None),
        (*[lambda n: {"prompt": chat("sum it up", f"passage {n}")}] * 2, None),
        (lambda n: plain(n) | {"level": 1}, plain, "named"),
        (lambda n: {"prompt": "go", "level": n}, lambda n: {"prompt": "go", "level": str(n)}, "named"),
        *(
            (lambda n: plain(n) | {"level": 1, "id": n}, lambda n: plain(n) | {"level": 1, "id": 99 + n}, reset)
            for reset in ENVIRONMENTS
        ),
        *(
            (lambda n: {"level": n, "id": n}, lambda n: {"level": n, "id": 99 + n}, reset)
            for reset in ("named", "looked up", "formatted")
        ),
        # The environment draws the problems, and a row only stands for an episode.
        (*[lambda n: {"prompt": "play"}] * 2, "unread"),
    ],
)
def test_the_overlap_is_left_out_and_reported(prompts, train, held, reset):
    found = prompts(train, held, reset)
    assert (list(found.train["n"]), list(found.heldout["n"]), found.overlap) == ([*TRAIN], [8, 9, 10, 11], 2)
    assert any("2 rows whose prompt is also in training" in note for note in found.notes)


def test_a_column_that_the_environment_reads_makes_another_problem(prompts):
    found = prompts(lambda n: plain(n) | {"level": 1}, lambda n: plain(n) | {"level": 2}, "looked up")
    assert (list(found.heldout["n"]), found.overlap, found.earlier_heldout) == ([*HELD], 0, None)


def test_a_split_holds_out_no_other_spelling_of_a_training_prompt(load):
    rows = [
        {"prompt": unicodedata.normalize(form, f"caf\xe9 {n}"), "n": n} for n in range(20) for form in ("NFC", "NFD")
    ]
    found = load(rows, test_split_size=0.5)
    assert sorted(found.heldout["n"]) == sorted({*range(20)} - {*found.train["n"]}) != []


def test_a_power_is_not_a_digit():
    assert in_training([{"prompt": "2\xb2"}, {"prompt": "22"}], [{"prompt": "22"}]) == [False, True]


@given(st.text(), st.text(), st.sampled_from(["NFC", "NFD"]))
def test_a_text_is_found_in_any_form_and_as_a_chat(text, system, form):
    other = {"prompt": chat(f" {unicodedata.normalize(form, text)}\n", system)}
    assert in_training([other], [{"prompt": text}]) == in_training([{"prompt": text}], [other]) == [True]
