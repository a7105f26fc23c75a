"""What holds for the project as a whole."""

import ast
import re
from dataclasses import fields

import pytest
import trl

import rlkit
import rlkit.rewards
from rlkit.cli import keys
from rlkit.cli.main import main
from rlkit.runs.keys import FIELDS
from tests.kit.commands import ROOT

SHARED = [
    "checkpoints",
    "described",
    "errors",
    "files",
    "imports",
    "ownership",
    "processes",
    "secrets",
    "terminal",
    "timing",
    "unrecorded",
]
ORDER = "objective policy rewards data config rollouts update trainers monitors runs compare diagnostics cli".split()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_up_the_list(package):
    names = {name for path in (ROOT / "rlkit" / package).glob("*.py") for name in imports(path)}
    used = {name.split(".")[1] for name in names if name.startswith("rlkit.")}
    assert used and used <= {*SHARED, *ORDER[: ORDER.index(package) + 1]}
    if package == "objective":
        assert used == {"objective"}
        assert {name.split(".")[0] for name in names} <= {"rlkit", "torch", "typing", "collections", "math"}


def test_the_public_names():
    assert sorted(rlkit.__all__) == ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer", "TextEnvironment"]
    assert sorted(rlkit.rewards.__all__) == "accuracy arithmetic_steps exact_match format json_match tag_count".split()


def test_the_page_of_keys_is_up_to_date_and_has_every_key_that_is_not_trls():
    trls = {field.name for section in (trl.GRPOConfig, trl.ModelConfig) for field in fields(section)}
    text = (ROOT / "docs" / "keys.md").read_text()
    assert text == keys.page(), "Run `make docs`."
    assert [key for key in FIELDS.keys() - trls if f"\n| `{key}` |" not in text] == []


def test_the_command_finds_keys_and_says_which_are_refused(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    assert [main(["keys"]), main(["keys", "Warmup-steps"]), main(["keys", "fsdp"]), main(["keys", "betta"])] == [
        0,
        0,
        0,
        2,
    ]
    printed = capsys.readouterr()
    assert re.search(r"max_eval_samples +200 ", printed.out) and re.search(r"\n *warmup_steps +0 ", printed.out)
    assert re.search(r"fsdp +Not supported", printed.out) and "Did you mean `beta`" in printed.err


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("algorithm", "A preset, which"),
        ("bf16", "Mixed precision. By default it is on where a GPU"),
        ("logging_steps", "1 "),
        ("torch_dtype", "Read as `dtype`"),
        ("save_only_model", "Has no effect"),
    ],
)
def test_a_key_is_shown_as_a_recipe_reads_it(capsys, key, row):
    assert main(["keys", key]) == 0
    assert re.search(rf"\n *{key} +{row}", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
