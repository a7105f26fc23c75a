"""A summary as tables of text, for the terminal and the report alike, and as CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.common.statistics import MOST_SEEDS
from rlkit.compare.study import title_of
from rlkit.store.atomic import to_json, write_text

CSV_COLUMNS = """name settings n mean low high difference difference_low difference_high verdict seeds_needed steps
    sampled_tokens tuned start kl with_prompts_low with_prompts_high""".split()
Columns = dict[str, Callable[[dict[str, Any]], str]]  # each title, with what gives an arm's cell


@dataclass
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]


def with_interval(mean: float | None, low: float | None, high: float | None, form: str = "{:.3f}") -> str:
    if mean is None:
        return "-"
    return form.format(mean) + ("" if low is None else f" [{form.format(low)}, {form.format(high)}]")


def _difference(row: dict[str, Any]) -> str:
    if row["verdict"] == "baseline":
        return ""
    return with_interval(row["difference"], row["difference_low"], row["difference_high"], "{:+.3f}")


def _verdict(row: dict[str, Any]) -> str:
    if row["verdict"] != "unclear":
        return row["verdict"]
    if row.get("crude"):
        return "unclear (lower `eval_steps`)"
    if row["pairs"] < 2:
        return "unclear (needs 2 shared seeds or more)"
    if row["seeds_needed"]:
        return f"unclear (needs about {row['seeds_needed']} seeds)"
    return "unclear (equal so far)" if abs(row["difference"]) < 1e-9 else f"unclear (needs over {MOST_SEEDS:,} seeds)"


def _number(value: float | None, form: str = "{:.3f}") -> str:
    return "-" if value is None else form.format(value)


def _columns(title: str, arms: list[dict[str, Any]], columns: Columns) -> TextTable:
    """A column that would be empty for every arm is left out."""
    cells = {name: [*map(cell, arms)] for name, cell in columns.items()}
    shown = {name: texts for name, texts in cells.items() if {*texts} - {"", "-", "baseline"} or name == "arm"}
    return TextTable(title, list(shown), [list(row) for row in zip(*shown.values(), strict=True)])


def _arms(title: str, metric: str, arms: list[dict[str, Any]]) -> TextTable:
    columns: Columns = {
        "arm": lambda arm: arm["name"],
        "seeds": lambda arm: str(arm["n"]),
        "at the start": lambda arm: _number(arm.get("start")),
        f"held-out {title_of(metric)} [95%]": lambda arm: with_interval(arm["mean"], arm["low"], arm["high"]),
        "difference [95%, corrected]": _difference,
        "also over prompts": _over_prompts,
        "verdict": _verdict,
    }
    return _columns(title, arms, columns)


def _over_prompts(arm: dict[str, Any]) -> str:
    low, high = arm.get("with_prompts_low"), arm.get("with_prompts_high")
    return "" if low is None else f"[{low:+.3f}, {high:+.3f}]"


def _details(arms: list[dict[str, Any]]) -> TextTable:
    """Means over the seeds. Where the KL was not scored on held-out prompts, the last logged one stands in."""
    held_out = any(arm["kl"] is not None for arm in arms)
    columns: Columns = {"arm": lambda arm: arm["name"]}
    for key in dict.fromkeys(key for arm in arms for key in arm["tuned"]):
        columns[f"tuned {key}"] = lambda arm, key=key: str(arm["tuned"].get(key, "-"))  # type: ignore[misc]
    for name in dict.fromkeys(name for arm in arms for name in arm["rewards"]):
        columns[f"{name} reward"] = lambda arm, name=name: _number(arm["rewards"].get(name))  # type: ignore[misc]
    columns |= {
        "final KL" if held_out else "final KL in training": lambda arm: _number(
            arm["kl" if held_out else "training_kl"]
        ),
        "length": lambda arm: _number(arm["length"], "{:.1f}"),
        "steps": lambda arm: _number(arm["steps"], "{:,.0f}"),
        "sampled tokens": lambda arm: _number(arm["sampled_tokens"], "{:,.0f}"),
    }
    return _columns("Where the arms ended" if len(arms) > 1 else "Where it ended", arms, columns)


def summary_tables(summary: dict[str, Any]) -> list[TextTable]:
    """The final scores first. A comparison at an equal budget is shown where the arms spent different ones."""
    metric, arms = summary["metric"], summary["arms"]
    tables = [_arms("At the end of training", metric, arms)] + [_details(arms)] * any(arm["n"] for arm in arms)
    if len({effect["key"] for effect in summary["main_effects"]}) > 1:
        rows = [
            [effect["key"], f"{effect['value']} against {effect['against']}", _difference(effect), _verdict(effect)]
            for effect in summary["main_effects"]
        ]
        tables.append(TextTable("Main effects", ["key", "values", "difference [95%, corrected]", "verdict"], rows))
    for name, spent, unit in (("equal_steps", "steps", "steps"), ("equal_tokens", "sampled_tokens", "sampled tokens")):
        if len({arm[spent] for arm in arms} - {None}) > 1:
            tables.append(_arms(f"At {summary[name]['budget']:,.0f} {unit}", metric, summary[name]["arms"]))
    if equal := summary["equal_kl"]:
        columns: Columns = {
            "arm": lambda arm: arm["name"],
            "seeds": lambda arm: str(arm["pairs"]),
            "mean KL": lambda arm: _number(arm["kl"]),
            "difference [95%, corrected]": _difference,
            "verdict": _verdict,
        }
        tables.append(_columns(f"At equal held-out KL, against {arms[0]['name']}", equal["arms"], columns))
    return tables


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        value = to_json(value) if isinstance(value, dict | list) else value
        risky = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
        return f"'{value}" if risky else value

    text = io.StringIO()
    csv.writer(text).writerows([header, *([cell(value) for value in row] for row in rows)])
    write_text(path, text.getvalue())
