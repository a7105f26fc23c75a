"""Refuse multiple-choice rows that the model could only guess at."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rlkit.common.errors import InputError
from rlkit.data.chat import Text
from rlkit.data.table import Table, as_text, fold

ALL_OPTIONS = re.compile(r"(.*[._])?(choices|options|endings|alternatives)|mc\d_targets")
ONE_OPTION = re.compile(r"(?:option|choice|answer|opt?)_?([a-j])|(?:option|choice|ending|opt)_?(\d+)")
LETTER = re.compile(r"\(?([A-Ja-j])[).]?")
POSITION = re.compile(r"(\d\d?)(?:\.0)?")
WORD = re.compile(r"[^\W_]+")


def refuse_hidden_options(
    table: Table, prompts: list[Text], answers: list[str], asked: str | None, placed: Collection[str]
) -> None:
    """`asked` is the prompt's column, and `placed` holds those that the template shows."""
    names = _option_columns(table, answers, asked)
    unplaced = [name for name in names if not any(shown.partition(".")[0] == name or shown == name for shown in placed)]
    # The share of the options' words that each prompt lacks.
    lacking = {
        row: len(words - set(_shown(prompts[row]))) / len(words)
        for row, options in enumerate(_options(table, unplaced))
        if prompts[row] and (words := set(_words(*options)))
    }
    # A question shares a few words with its options by chance, and a copy of them may be worded a little apart.
    hidden = [row for row, share in lacking.items() if share > 0.2]
    if len(hidden) * 2 <= len(lacking):
        hidden = [row for row in hidden if lacking[row] > 0.8 and answers and _is_label(answers[row])]
    if hidden:
        lines = [f"{_label(name)}. {{{name}}}" if len(names) > 1 else f"{{{name}}}" for name in names]
        template = "\\n".join(["{prompt}", *lines])
        raise InputError(
            f"{table.place(hidden[0])}: the prompt leaves out the options in "
            f"{', '.join(f'`{name}`' for name in unplaced)}, so the model cannot see them. If it is not meant to, set "
            f'`dataset_allow: [hidden_options]`. Otherwise show them with `prompt_template: "{template}"`.'
        )


def refuse_positions(table: Table, prompts: list[Text], answers: list[str], asked: str | None) -> None:
    """With the gold `2`, a model that names the right option by its letter or its text would be marked wrong."""
    names = _option_columns(table, answers, asked)
    unexplained = []
    for row, (gold, options) in enumerate(zip(answers, _options(table, names), strict=False)):
        if not gold.strip() or not options or not prompts[row]:
            continue
        position = POSITION.fullmatch(gold.strip())
        if not position or int(position[1]) > len(options):
            return
        if gold.strip() not in options and not _is_numbered(prompts[row], int(position[1]), options):
            unexplained.append(row)
    if unexplained:
        raise InputError(
            f"{table.place(unexplained[0])}: the answers, such as `{answers[unexplained[0]]}`, are positions in "
            f"{', '.join(f'`{name}`' for name in names)}, so the right letter or text would be marked wrong. Name a "
            "column of letters or texts in `dataset_answer_column`. Or ask for the position in `prompt_template`, "
            "saying where the count starts, and set `dataset_allow: [option_positions]`."
        )


def _option_columns(table: Table, answers: list[str], asked: str | None) -> list[str]:
    parent = (asked or "").rpartition(".")[0]
    names = [*table.columns, *(table.fields(parent) if parent in table.columns else [])]
    names = [name for name in names if name != asked]
    letters = [name for name in names if LETTER.fullmatch(name)]
    # Columns `a` and `b` are operands, unless the answers point at them.
    positions = set(map(str, range(len(letters) + 1)))
    by_position = len(letters) > 2 and bool(answers) and all(gold.strip() in positions for gold in answers if gold)
    if not by_position and not (letters and any(LETTER.fullmatch(gold.strip()) for gold in answers)):
        letters = []
    each = [name for name in names if ONE_OPTION.fullmatch(fold(name)) or name in letters]
    return each if len(each) > 1 else [name for name in names if ALL_OPTIONS.fullmatch(fold(name))][:1]


def _label(column: str) -> str:
    match = ONE_OPTION.fullmatch(fold(column)) or LETTER.fullmatch(column)
    return "".join(match.groups("")).upper() if match else column


def _is_label(answer: str) -> bool:
    return bool(LETTER.fullmatch(answer.strip()) or POSITION.fullmatch(answer.strip()))


def _options(table: Table, names: list[str]) -> list[list[str]]:
    """Those of each row."""
    rows = zip(*map(table.values, names), strict=True)
    return [_listed(cells[0] if len(cells) == 1 else list(cells)) for cells in rows]


def _listed(cell: Any) -> list[str]:
    """The options in a cell, in the shapes that data sets give them. An object of settings holds none."""
    if isinstance(cell, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if cell.lstrip().startswith(("[", "{")) and "\\" not in cell and "' '" not in cell:
                return _listed(ast.literal_eval(cell.strip()))
        # As numpy prints an array, or as people type a list.
        parts = re.findall(r"'(.*?)'", cell) if cell.startswith(("['", "{'text'")) else re.split(r"[,;|\n]", cell)
        cell = parts if len(parts) > 1 or len(cell.split()) > 3 else []
    if isinstance(cell, dict):
        labelled = all(_is_label(str(key)) for key in cell)
        cell = list(cell.values()) if labelled else cell.get("text") or cell.get("choices")
    if not isinstance(cell, list):
        return []
    texts = (as_text(item.get("text", item) if isinstance(item, dict) else item).strip() for item in cell)
    return [text for text in texts if text]


def _words(*texts: str) -> list[str]:
    return [word for text in texts for word in WORD.findall(text.replace("\\n", " ").casefold())]


def _shown(prompt: Text) -> list[str]:
    return _words(prompt) if isinstance(prompt, str) else _words(*(message["content"] for message in prompt))


def _is_numbered(prompt: Text, position: int, options: list[str]) -> bool:
    """Whether the prompt puts this number before its option, counting from 0 or from 1."""
    shown = " ".join(["", *_shown(prompt), ""])
    return any(
        " ".join(["", str(position), *_words(option), ""]) in shown
        for option in options[max(position - 1, 0) : position + 1]
    )
