"""What a report writes for a paper: the figures as PDF, the main table, and the curves' points."""

import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from rlkit.compare.table_files import as_latex, as_markdown
from rlkit.compare.tables import TextTable
from tests.compare.test_report import write_run
from tests.kit.commands import rlkit


def cells_of(markdown):
    """As a reader sees them. None stands for a cell that has become more than text."""
    parsed = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    cells = [token.children for token in parsed if token.type == "inline"]
    return ["".join(p.content for p in cell) if all(p.type == "text" for p in cell) else None for cell in cells]


def test_a_report_has_pdfs_panels_tables_and_every_point_of_its_curves(tmp_path):
    for name, beta, score in (("=base", 0, 0.5), ("low_kl", 0.1, 0.25)):
        write_run(tmp_path / name, score, beta=beta)
    out = tmp_path / "out"
    assert rlkit("report", tmp_path / "=base", tmp_path / "low_kl", "--output", out) == 0
    figures = out / "figures"
    assert {file.stem for file in figures.glob("*.pdf")} == {file.stem for file in figures.glob("*.png")} > {"cost"}
    for axis in ("step", "sampled_tokens", "seconds"):
        panels = {file.name for file in (figures / f"curves_{axis}").iterdir()}
        assert panels == {"reward.pdf", "eval_reward.pdf", "eval_accuracy.pdf", "kl.pdf"}
    for file in figures.rglob("*.pdf"):
        assert re.fullmatch(rb"%PDF.*%%EOF\s*", file.read_bytes(), re.DOTALL)
        assert b"/BaseFont" not in file.read_bytes()  # so none that a publisher could refuse

    assert cells_of((out / "summary.md").read_text())[-6:-1] == ["low_kl", "1", "0.000", "0.250", "-0.250"]
    assert r"low\_kl & 1 & 0.000 & 0.250 & $-$0.250 & " in (out / "summary.tex").read_text()
    header, *rows = csv.reader((figures / "curves.csv").open())
    assert header == ["arm", "seed", "step", "sampled_tokens", "seconds", "metric", "value"]
    assert {row[0] for row in rows} == {"'=base", "low_kl"} and len(rows) == 2 * (4 + 4 + 2 + 3)
    accuracy = [[*map(float, (*row[2:5], row[6]))] for row in rows if row[0] == "low_kl" and row[5] == "eval_accuracy"]
    assert accuracy == [[0, 0, 0, 0], [2, 200, 2, 0.125], [4, 400, 4, 0.25]]


PIECES = [*"\\`*_[]()<>|&~$!#-=: a\n", "&amp;", "<b>", "[a](b)", "![a](b)", "[a][b]", "<http://a.b>", "\\|", "**a**"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_in_markdown_text_stays_text(text):
    shown = text.replace("\n", " ").strip()
    assert cells_of(as_markdown(TextTable("", [text, "b"], [[text, "c"]]))) == [shown, "b", shown, "c"]


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("a_b & 5% #1 $x$", r"a\_b \& 5\% \#1 \$x\$"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("<a|b>", r"\textless{}a\textbar{}b\textgreater{}"),
        ("--x ?` ,,''", r"-{}-x ?\textasciigrave{} ,{},\textquotesingle{}\textquotesingle{}"),
        (" [1cm] x\n\ny", "{}[1cm] x  y"),
        ("*", "{}*"),
        ("-0.500 [-0.700, +0.100] lr=1e-5", "$-$0.500 [$-$0.700, $+$0.100] lr=1e-5"),
    ],
)
def test_in_latex_text_stays_text(text, latex):
    lines = as_latex(TextTable("", ["arm", "n"], [[text, "1"]])).splitlines()
    assert lines[0] == r"\begin{tabular}{ll}" and lines[4:] == [latex + r" & 1 \\", r"\bottomrule", r"\end{tabular}"]
