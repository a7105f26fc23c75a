"""Summaries and the page, on run folders with scores that are known."""

import csv
import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product

import pytest
from matplotlib.image import imread

from rlkit.compare.study import read_study
from rlkit.compare.summary import summarise
from rlkit.store.atomic import write_json, write_lines
from rlkit.store.run_folder import RunFolder
from tests.kit.commands import REWARDS, rlkit, write_recipe

HOSTILE = "=cmd|'/c calc'!A1 </td><script>document.title='ran'</script><img src=x>"
LUCK = {1: 0.0, 2: 0.05, 3: -0.04}


def write_run(path, score, tokens=100, status="finished", **settings):
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.update(status=status, error="it <b>broke</b>" if status == "failed" else None)
    folder.save_settings({"seed": 1} | settings)
    steps = [{"step": n, "sampled_tokens": n * tokens, "seconds": n, "reward": n / 4, "kl": n / 9} for n in range(1, 5)]
    steps[1] |= {"eval_accuracy": score / 2, "time/sample": 1.0}
    write_lines(path / "metrics.jsonl", steps)
    side = {"n": 1000, "reward": 0.1, "examples": [{"prompt": HOSTILE, "completion": HOSTILE, "reward": None}]}
    after = {"after": side | {"accuracy": score}} if status == "finished" else {}
    folder.save_evaluation({"before": side | {"accuracy": 0.0}} | after)


@pytest.fixture
def sweep(tmp_path):
    """`a` adds 0.2 and doubles the tokens, and `b` adds only noise."""
    arms = []
    for a, b in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        arms.append({"name": f"$a={a}$,<b={b}>", "folder": f"{a}{b}", "settings": {"a": a, "b": b}})
        for seed, luck in LUCK.items():
            score = 0.5 + luck + 0.2 * a + 0.01 * b * (seed - 2)
            write_run(tmp_path / f"{a}{b}" / f"seed-{seed}", score, tokens=100 * (1 + a))
    write_run(tmp_path / "01" / "seed-4", 0.9, status="failed")
    write_lines(tmp_path / "00/seed-1/alarms.jsonl", [{"step": 2, "monitor": "kl_spike", "message": "KL jumped"}])
    manifest = {"format_version": 1, "seeds": [1, 2, 3, 4], "metric": None, "grid": {"a": [0, 1], "b": [0, 1]}}
    write_json(tmp_path / "sweep.json", manifest | {"arms": arms})
    assert rlkit("report", tmp_path) == 0
    return tmp_path


def test_the_summary_has_verdicts_main_effects_and_an_equal_budget(sweep):
    summary = json.loads((sweep / "summary.json").read_text())
    arms = summary["arms"]
    assert [arm["verdict"] for arm in arms] == ["baseline", "unclear", "better", "better"]
    assert [arm["difference"] for arm in arms] == pytest.approx([0, 0, 0.2, 0.2])
    assert "1 of the 4 runs of $a=0$,<b=1> failed" in summary["caveats"][0]
    assert (arms[1]["n"], arms[1]["failed"], arms[0]["unfinished"]) == (3, [4], [4])
    effects = [(effect["key"], effect["difference"], effect["verdict"]) for effect in summary["main_effects"]]
    assert effects == [("a", pytest.approx(0.2), "better"), ("b", pytest.approx(0), "unclear")]
    # At the baseline's 400 tokens, an arm that spends twice as many is at its second step and half its score.
    equal = summary["equal_tokens"]
    assert (equal["budget"], equal["arms"][2]["verdict"]) == (400, "worse")
    assert equal["arms"][2]["mean"] == pytest.approx((0.7 + 0.01 / 3) / 2)
    rows = list(csv.DictReader((sweep / "summary.csv").open()))
    assert [float(row["mean"]) for row in rows] == [arm["mean"] for arm in arms]
    assert {row["completion"] for row in csv.DictReader((sweep / "samples.csv").open())} == {"'" + HOSTILE}


def test_long_names_stay_inside_the_figures(tmp_path):
    runs = {tmp_path / f"{'m' * 40}{beta}-{seed}": {"beta": beta, "seed": seed} for beta in (0, 1) for seed in (1, 2)}
    for path, settings in runs.items():
        write_run(path, settings["seed"] / 4, **settings)
    assert rlkit("report", *runs, "--output", tmp_path / "out") == 0
    for name, inches in (("differences", 8), ("cost", 6)):
        picture = imread(tmp_path / "out" / "figures" / f"{name}.png")
        assert picture.shape[1] == 130 * inches
        assert picture[:, [0, -1]].min() == picture[[0, -1]].min() == 1  # the border is white


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_in_a_browser_the_page_is_whole_and_text_stays_text(sweep, tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [f"--{flag}" for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]]
    words = [browser, *flags, f"--user-data-dir={tmp_path_factory.mktemp('browser')}", "--dump-dom"]
    shown = subprocess.run([*words, (sweep / "report.html").as_uri()], capture_output=True, text=True, timeout=300)
    page = Page(shown.stdout)
    assert HOSTILE in page.text and "it <b>broke</b>" in page.text and "KL jumped" in page.text
    assert page.text.index("are better") < page.text.index("Curves") < page.text.index("Settings that differ")
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) == len(list(sweep.glob("figures/*.png"))) == 6
    assert all(source.startswith("data:image/png") for source in sources)


def test_runs_that_differ_only_in_their_seed_are_one_arm(tmp_path):
    for name, seed, beta in [("x", 1, 0), ("y", 2, 0), ("z", 1, 0.1)]:
        write_run(tmp_path / name, 0.5, seed=seed, beta=beta, learning_rate=1)
    assert rlkit("report", *(tmp_path / name for name in "xyz"), "--output", tmp_path / "out") == 0
    arms = json.loads((tmp_path / "out" / "summary.json").read_text())["arms"]
    assert [(arm["name"], arm["n"], arm["settings"]) for arm in arms] == [
        ("x", 2, {"beta": 0}),
        ("z", 1, {"beta": 0.1}),
    ]


def test_scores_that_do_not_measure_the_same_thing_are_flagged(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, max_steps=1)
    assert rlkit("train", recipe) == 0
    (tmp_path / "mine.py").write_text(REWARDS + "# edited")
    assert rlkit("train", recipe, "--max_eval_samples", 3, "--reward_weights", 2, "--output_dir", tmp_path / "b") == 0
    assert rlkit("report", tmp_path / "run", tmp_path / "b", "--output", tmp_path / "out") == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(words in page for words in ("Too few seeds", "different held-out", "different rewards", "mine.py was"))


FACTS = {
    "data_fingerprint": "a",
    "held_out_fingerprint": "a",
    "column_fingerprints": {"train": {"level": "a"}, "held_out": {"solution": "a"}},
    "code_fingerprints": {"mine.py": "a", "method.py": "a"},
    "source_fingerprints": {"model_name_or_path": ["a"]},
}
SETTINGS = {"reward_funcs": ["mine.py:f"], "advantage": "method.py:f", "beta": 0.1, "kl_placement": "reward"}


def two_kinds(folder, facts, **settings):
    """Seeds 1 to 3 of one kind of run, and of another that scores 0.2 more."""
    for seed, luck in LUCK.items():
        for name, more, own, keys in (("a", 0, {}, {}), ("b", 0.2, facts, settings)):
            write_run(folder / f"{name}{seed}", 0.5 + luck + more, seed=seed, **SETTINGS | keys)
            RunFolder(folder / f"{name}{seed}").update(**FACTS | own)


@pytest.mark.parametrize(
    ("facts", "reason", "verdict"),
    [
        ({"data_fingerprint": "b"}, "training prompts or answers differ", "better"),
        ({"column_fingerprints": {"train": {"level": "b"}}}, "column `level`", "better"),
        ({"source_fingerprints": {"model_name_or_path": ["b"]}}, "files of their `model_name_or_path`", "better"),
        ({"code_fingerprints": {"method.py": "b"}}, "method.py was not the same", "better"),
        ({"format_version": 1}, "KL in the reward", "better"),
        ({"held_out_fingerprint": "b"}, "held-out prompts or answers differ", "not comparable"),
        ({"code_changes": [{"step": 2, "file": "mine.py", "fingerprint": "b"}]}, "mine.py was", "not comparable"),
    ],
)
def test_runs_with_other_data_code_or_formulas_are_never_pooled(tmp_path, facts, reason, verdict):
    two_kinds(tmp_path, facts)
    assert [list(arm.runs) for arm in read_study([tmp_path / "a1", tmp_path / "b2"]).arms] == [[1], [2]]
    summary = summarise(read_study([tmp_path]))
    assert any("not seeds of one arm" in line and reason in line for line in summary["caveats"])
    other = summary["arms"][1]
    assert (other["verdict"], other["difference"]) == (verdict, pytest.approx(0.2) if verdict == "better" else None)

    (tmp_path / "sweep" / "arm").mkdir(parents=True)
    for seed, name in enumerate(["b1", "a2", "a3"], 1):
        (tmp_path / name).rename(tmp_path / "sweep" / "arm" / f"seed-{seed}")
    arms = [{"name": "arm", "folder": "arm", "settings": {}}]
    manifest = {"format_version": 1, "seeds": [1, 2, 3], "metric": None, "grid": {}, "arms": arms}
    write_json(tmp_path / "sweep" / "sweep.json", manifest)
    summary = summarise(read_study([tmp_path / "sweep"]))
    assert summary["arms"][0]["scores"] == pytest.approx({"2": 0.55, "3": 0.46})
    assert any("seed-1 is left out" in line and reason in line for line in summary["caveats"])


@pytest.mark.parametrize(
    ("facts", "settings", "metric", "verdict"),
    [
        ({"held_out_fingerprint": "b"}, {"system_prompt": "Be brief."}, "accuracy", "better"),
        ({}, {"reward_weights": [2]}, "accuracy", "better"),
        ({}, {"reward_weights": [2]}, "reward", "not comparable"),
        ({"format_version": 1}, {"reward_funcs": ["accuracy"]}, "accuracy", "not comparable"),
    ],
)
def test_only_scores_that_measure_the_same_thing_get_a_verdict(tmp_path, facts, settings, metric, verdict):
    two_kinds(tmp_path, facts, **settings)
    summary = summarise(replace(read_study([tmp_path]), chosen_metric=metric))
    assert {part["arms"][1]["verdict"] for part in (summary, summary["equal_steps"])} == {verdict}


def test_runs_whose_code_was_edited_at_different_steps_or_never_are_of_three_kinds(tmp_path):
    for seed, step in enumerate([None, 2, 3, 3]):
        write_run(tmp_path / str(seed), 0.5, seed=seed)
        changes = [{"step": step, "file": "mine.py", "fingerprint": "b"}] if step else []
        RunFolder(tmp_path / str(seed)).update(
            code_fingerprints={"mine.py": "a" if step else "b"}, code_changes=changes
        )
    assert [list(arm.runs) for arm in read_study([tmp_path]).arms] == [[0], [1], [2, 3]]


def test_a_grid_over_the_reward_has_no_main_effect_on_the_reward(tmp_path, capsys):
    grid = {"reward_weights": [[1], [2]], "beta": [0, 1]}
    cells = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    for (number, cell), seed in product(enumerate(cells), LUCK):
        write_run(tmp_path / str(number) / f"seed-{seed}", 0.5, seed=seed, **cell)
    arms = [{"name": str(number), "folder": str(number), "settings": cell} for number, cell in enumerate(cells)]
    manifest = {"format_version": 1, "seeds": [*LUCK], "metric": "reward", "grid": grid, "arms": arms}
    write_json(tmp_path / "sweep.json", manifest)
    assert rlkit("report", tmp_path) == 0 and "2, 3 are not comparable" in capsys.readouterr().out
    effects = json.loads((tmp_path / "summary.json").read_text())["main_effects"]
    assert [(effect["verdict"], effect["difference"]) for effect in effects] == [
        ("not comparable", None),
        ("unclear", 0),
    ]


def test_the_interval_of_an_accuracy_stays_between_0_and_1(tmp_path):
    for seed, score in enumerate([0.75, 0.875]):
        write_run(tmp_path / str(seed), score, seed=seed)
    [arm] = summarise(read_study([tmp_path]))["arms"]
    assert (arm["low"], arm["high"]) == (pytest.approx(0.8125 - 12.706 * 0.0625, abs=1e-4), 1)


@pytest.mark.parametrize(("score", "flagged"), [(0.0, True), (1.0, True), (0.5, False)])
def test_arms_that_all_fail_or_all_succeed_are_flagged(tmp_path, capsys, score, flagged):
    runs = {tmp_path / f"{beta}-{seed}": {"beta": beta, "seed": seed} for beta in (0, 1) for seed in (1, 2)}
    for path, settings in runs.items():
        write_run(path, score, **settings)
    assert rlkit("report", *runs, "--output", tmp_path / "out") == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert "unclear (equal so far)" in page and ("cannot be told apart" in page) == flagged
    assert ("cannot be told apart" in capsys.readouterr().err) == flagged


def test_a_run_that_has_only_begun_has_a_report_and_an_empty_folder_none(tmp_path):
    assert rlkit("report", tmp_path) == 2
    RunFolder(tmp_path).update(status="running")
    assert rlkit("report", tmp_path) == 0
    assert "No run has a final held-out score" in (tmp_path / "report.html").read_text()


def test_seeds_from_an_earlier_and_this_release_are_one_arm(tmp_path):
    added = {"dataset_answer_column": "auto", "legacy_data": False, "reward_warning_seconds": 60.0}
    for seed, settings in ((1, {"dataset_answer_column": "solution"}), (2, added)):
        write_run(tmp_path / str(seed), 0.5, seed=seed, **settings)
        RunFolder(tmp_path / str(seed)).update(data_fingerprint="same")
    assert [list(arm.runs) for arm in read_study([tmp_path]).arms] == [[1, 2]]


def test_an_effect_whose_sign_depends_on_another_key_and_untuned_switches_get_caveats(tmp_path):
    arms, scores = [], {("loss", 0.01): 0.6, ("reward", 0.01): 0.61, ("loss", 0.1): 0.6, ("reward", 0.1): 0.1}
    for number, ((placement, beta), score) in enumerate(scores.items()):
        arms.append({"name": str(number), "folder": str(number), "settings": {"kl_placement": placement, "beta": beta}})
        for seed, luck in LUCK.items():
            write_run(tmp_path / str(number) / f"seed-{seed}", score + luck, advantage="batch", **arms[-1]["settings"])
    grid = {"kl_placement": ["loss", "reward"], "beta": [0.01, 0.1]}
    write_json(
        tmp_path / "sweep.json", {"format_version": 1, "seeds": [*LUCK], "metric": None, "grid": grid, "arms": arms}
    )
    untuned, reversal = summarise(read_study([tmp_path]))["caveats"]
    assert "differ in `kl_placement`" in untuned and "Put `beta` under `tune`" in untuned
    assert "`kl_placement: reward` depends on `beta`: it is -0.500 at 0.1, and +0.010 at 0.01" in reversal
    for tried, caveats in (([0.1], [untuned, reversal]), ([0.01, 0.1], [reversal])):  # one value is no tuning
        assert summarise(replace(read_study([tmp_path]), tune={"beta": tried}))["caveats"] == caveats
    for saved in tmp_path.glob("*/*/recipe.yaml"):  # with this advantage, `beta` has one scale in both places
        saved.write_text(saved.read_text().replace("batch", "group"))
    assert summarise(read_study([tmp_path]))["caveats"] == [reversal]


def test_a_best_value_at_the_edge_is_flagged_unless_it_ties_and_a_setting_that_diverged_cannot_win(tmp_path):
    trials = [{"name": str(beta), "folder": str(beta), "values": {"beta": beta}} for beta in (0.01, 0.1, 1)]
    for arm, scores in {"a": [0.1, 0.5, 0.9], "b": [0.1, 0.5, 0.9], "c": [0.5, 0.5, 0.1]}.items():
        for trial, score in zip(trials, scores, strict=True):
            for seed in (8, 9):
                status = "failed" if (arm, score, seed) == ("b", 0.9, 9) else "finished"
                write_run(tmp_path / arm / "tuning" / trial["folder"] / f"seed-{seed}", score, status=status)
    failed = RunFolder(tmp_path / "b" / "tuning" / "1" / "seed-9")
    failed.update(error="The policy's loss is nan in step 3.")
    arms = [{"name": name, "folder": name, "settings": {}} for name in "abc"]
    design = {"tune": {"beta": [0.01, 0.1, 1]}, "tuning_seeds": [8, 9], "trials": trials, "arms": arms}
    write_json(tmp_path / "sweep.json", {"format_version": 1, "seeds": [1], "metric": None, "grid": {}} | design)
    summary = summarise(read_study([tmp_path]))
    assert [arm["tuned"] for arm in summary["arms"]] == [{"beta": 1}, {"beta": 0.1}, {"beta": 0.01}]
    assert [caveat[:44] for caveat in summary["caveats"]] == [
        "For c, tuning found several values of `beta`",
        "For a, the best `beta` was 1, the highest th",
    ]
    failed.update(error="No space left on device")  # which says nothing against the setting
    assert summarise(read_study([tmp_path]))["arms"][1]["tuned"] == {}


def along_one_curve(folder, paces, curve):
    """Arms that differ only in their pace. A run's KL is the square of how far it has come."""
    for name, pace in paces.items():
        for seed, luck in LUCK.items():
            path, roots = folder / f"{name}-{seed}", [pace * step / 10 for step in range(5)]
            write_run(path, 0, seed=seed, pace=pace)
            sides = [{"n": 9, "kl": root**2, "reward": curve(root) + luck} for root in roots]
            logged = [{"eval_kl": side["kl"], "eval_reward": side["reward"]} for side in sides]
            steps = [{"step": n, "sampled_tokens": n * pace} | scores for n, scores in enumerate(logged)]
            write_lines(path / "metrics.jsonl", steps)
            RunFolder(path).save_evaluation({"before": sides[0], "after": sides[-1]})
    return summarise(replace(read_study([folder]), margin=0.05))


def test_arms_on_one_curve_of_reward_against_kl_are_equal_at_equal_kl_whatever_a_third_does(tmp_path):
    summary = along_one_curve(tmp_path, {"fast": 3, "slow": 1, "stalled": 0.001}, lambda root: root / 2)
    slow, stalled = summary["equal_kl"]["arms"]
    assert (summary["arms"][1]["difference"], slow["kl"], slow["difference"]) == pytest.approx((-0.4, 0.16, 0))
    assert (slow["verdict"], stalled["verdict"], stalled["crude"]) == ("same", "unclear", True)


def test_a_straight_line_from_the_start_gives_no_verdict(tmp_path):
    summary = along_one_curve(tmp_path, {"a slow one": 1, "fast": 12}, lambda root: 1 - 0.01**root)
    for row in (summary["equal_kl"]["arms"][0], summary["equal_tokens"]["arms"][1]):
        assert row["difference_high"] < -0.3 and row["verdict"] == "unclear"


def test_a_reward_of_0_or_1_that_ties_by_chance_settles_nothing(tmp_path):
    for seed in (1, 2):
        for name, right in (("a", 8 + seed), ("b", 10 + seed)):
            write_run(tmp_path / f"{name}{seed}", 0, seed=seed, arm=name)
            after = {"n": 20, "reward": right / 20, "by_prompt": {"reward": [1] * right + [0] * (20 - right)}}
            RunFolder(tmp_path / f"{name}{seed}").save_evaluation({"after": after})
    arm = summarise(read_study([tmp_path]))["arms"][1]
    assert (arm["difference"], arm["verdict"]) == (pytest.approx(0.1), "unclear")


def test_one_run_gets_no_empty_comparison(tmp_path):
    write_run(tmp_path / "run", 0.5, model_name_or_path="some/model", task="largest")
    assert rlkit("report", tmp_path / "run") == 0
    text = Page((tmp_path / "run" / "report.html").read_text().partition("<body>")[2]).text
    assert "went from 0.000 and ended at 0.500" in text and "some/model" in text and "largest" in text
    assert not any(word in text for word in ("difference", "verdict", "baseline", "Unclear"))
