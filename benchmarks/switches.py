"""Print the lab's tables for docs/results.md, and draw the README's figure. python -m benchmarks.switches [FOLDER]

FOLDER, by default `outputs`, holds the five sweeps that the page lists.
"""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlkit.common.statistics import Comparison, Design, compare
from rlkit.compare.figures import COLOURS, VERDICT_COLOURS
from rlkit.compare.study import Arm, Study, read_study
from rlkit.compare.summary import summarise
from rlkit.compare.tables import with_interval

FIGURE = Path(__file__).parent.parent / "docs" / "images" / "switches.png"
TITLES = {
    "lab_averaging": "Averaging",
    "lab_filtering": "Flat groups",
    "lab_kl": "KL placement",
    "process_rewards": "Process rewards",
}
Curves = dict[str, dict[int, np.ndarray]]  # by arm and seed: for each `beta`, the KL, true score and trained reward


def shown(comparison: Comparison, form: str = "{:+.3f}") -> str:
    found = comparison.difference
    return with_interval(found.mean, found.low, found.high, form)


def with_verdict(row: dict[str, Any]) -> str:
    interval = with_interval(row["difference"], row["difference_low"], row["difference_high"], "{:+.3f}")
    return f"{interval}, {'withheld' if row.get('crude') else row['verdict']}"


def side_effect(study: Study, arm: Arm, name: str, form: str) -> str:
    """Paired with the baseline, at the level of the sweep's own intervals."""
    own, base = (
        {seed: run.evaluation["after"][name] for seed, run in side.runs.items() if run.status == "finished"}
        for side in (arm, study.arms[0])
    )
    differences = [own[seed] - base[seed] for seed in own if seed in base]
    return shown(compare(differences, study.design(len(study.arms) - 1)), form)


def print_table(study: Study, summary: dict[str, Any]) -> None:
    at_tokens = summary["equal_tokens"]
    print(f"\n{study.title}, from {summary['arms'][0]['start']:.3f}. Tokens:", end=" ")
    print(", ".join(f"{row['sampled_tokens']:,.0f}" for row in summary["arms"]), *summary["caveats"], sep="\n")
    print(f"| arm | tuned | seeds | score | at equal steps | at {at_tokens['budget']:,.0f} tokens | length | entropy |")
    print("|---" * 8 + "|")
    for arm, row, equal in zip(study.arms, summary["arms"], at_tokens["arms"], strict=True):
        tuned = ", ".join(f"{value:g}" for value in row["tuned"].values())
        cells = [f"`{arm.name}`", tuned, str(row["n"]), f"{row['mean']:.3f}"]
        if arm is study.arms[0]:
            cells += ["", f"{equal['mean']:.3f}", f"{row['length']:.2f}", f"{row['entropy']:.3f}"]
        else:
            cells += [with_verdict(row), with_verdict(equal)]
            cells += [side_effect(study, arm, "length", "{:+.2f}"), side_effect(study, arm, "entropy", "{:+.3f}")]
        print(f"| {' | '.join(cells)} |")


def along_beta(study: Study) -> Curves:
    """An arm of that sweep is named after one of `lab_kl`, and then its `beta`."""
    points: dict[str, dict[int, list[list[Any]]]] = {}
    for arm in study.arms:
        for seed, run in arm.runs.items():
            point = [run.score(name) for name in ("kl", "right", "lenient")]
            points.setdefault(arm.name.partition("_")[0], {}).setdefault(seed, []).append(point)
    return {name: {seed: np.array(own) for seed, own in seeds.items()} for name, seeds in points.items()}


def print_equal_kl(curves: Curves, margin: float | None) -> None:
    roots = [np.sqrt(curve[:, 0]) for seeds in curves.values() for curve in seeds.values()]
    places = np.linspace(max(map(min, roots)), min(map(max, roots)), 4)[1:3]
    baseline, *others = curves
    design = Design(comparisons=len(others) * len(places), margin=margin)

    def read(name: str, place: float, column: int) -> np.ndarray:
        rising = [own[own[:, 0].argsort()] for own in curves[name].values()]
        return np.array([np.interp(place, np.sqrt(own[:, 0]), own[:, column]) for own in rising])

    for column, title in ((1, "true score"), (2, "trained reward")):
        for place in places:
            found = [compare([*read(name, place, column) - read(baseline, place, column)], design) for name in others]
            cells = " | ".join(f"{shown(comparison)}, {comparison.verdict}" for comparison in found)
            print(f"| {title} | {place**2:.3f} | {fmean(read(baseline, place, column)):.3f} | {cells} |")


def label_of(summary: dict[str, Any], name: str) -> str:
    baseline, own = summary["arms"][0], next(row for row in summary["arms"] if row["name"] == name)
    return f"{name}{'*' * (own['tuned'] != baseline['tuned'])} against {baseline['name']}"


def draw_differences(axes: Axes, summaries: dict[str, Any], budget: str | None) -> None:
    rows = [
        (label_of(summary, row["name"]), name, row)
        for name, summary in summaries.items()
        for row in (summary[budget] if budget else summary)["arms"][1:]
    ]
    margin = summaries["lab_kl"]["margin"]
    axes.axvspan(-margin, margin, color=VERDICT_COLOURS["same"], alpha=0.1, linewidth=0)
    axes.axvline(0, color="#999999", linewidth=1)
    heights = [at + list(TITLES).index(name) + 1 for at, (_, name, _) in enumerate(rows)]
    for height, (_, _, row) in zip(heights, rows, strict=True):
        verdict = "withheld" if row.get("crude") else row["verdict"]
        colour = VERDICT_COLOURS.get(verdict, "#bbbbbb")
        axes.plot([row["difference_low"], row["difference_high"]], [height] * 2, linewidth=2, color=colour)
        axes.plot(row["difference"], height, "o", markersize=4, color=colour)
        axes.text(1.01, height, verdict, transform=axes.get_yaxis_transform(), va="center", size=9, color=colour)
    axes.set_yticks(heights, [label if not budget else "" for label, _, _ in rows], size=9)
    for name, title in TITLES.items() if not budget else ():
        top = min(height for height, row in zip(heights, rows, strict=True) if row[1] == name) - 1
        axes.text(-0.03, top, title, transform=axes.get_yaxis_transform(), ha="right", va="center", weight="bold")
    axes.set_ylim(heights[-1] + 0.7, -0.7)
    axes.set_xscale("symlog", linthresh=0.05)
    axes.set_xlim(-0.16, 0.6)
    axes.set_xticks(ticks := [-0.1, -0.02, 0, 0.02, 0.1, 0.4], [f"{tick:g}" for tick in ticks], size=8)
    axes.set_xlabel("difference in the true score", size=9)
    axes.set_title("At equal sampled tokens" if budget else "At equal steps", loc="left", size=10)


def draw_curves(axes: Axes, curves: Curves) -> None:
    for (name, seeds), colour in zip(curves.items(), COLOURS, strict=False):
        kl, true, trained = np.mean(list(seeds.values()), axis=0).T
        axes.plot(kl, true, "o-", markersize=4, color=colour, label=name if name == "control" else f"KL in the {name}")
        axes.plot(kl, trained, "o:", markersize=3, color=colour)
    axes.set_xlabel("held-out KL, per token", size=9)
    axes.set_title("As beta falls: the true score,\nand (dotted) the gamed score", loc="left", size=10)
    axes.legend(frameon=False, fontsize=9)


def main(folder: Path) -> None:
    studies = {name: read_study([folder / name]) for name in TITLES}
    summaries = {name: summarise(study) for name, study in studies.items()}
    for name, study in studies.items():
        print_table(study, summaries[name])
    curves = along_beta(betas := read_study([folder / "lab_betas"]))
    print(f"\nAt equal KL: {', '.join(curves)}")
    print_equal_kl(curves, betas.margin)

    figure = Figure((11, 4.6), layout="constrained")
    panels = figure.subplots(1, 3)
    draw_differences(panels[0], summaries, None)
    draw_differences(panels[1], summaries, "equal_tokens")
    draw_curves(panels[2], curves)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "The band is the margin. Differences past 0.05 are on a log scale. * Tuned to another rate than its baseline.",
        size=9,
    )
    figure.savefig(FIGURE, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "outputs"))
