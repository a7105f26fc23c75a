"""Refuse multiple-choice rows that the model could only guess at."""

import ast
import re
import string
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rlkit.common.errors import InputError
from rlkit.data.chat import Text
from rlkit.data.table import Table, as_text, fold

ALL_OPTIONS = re.compile(r"(.*[._]|answer)?(choices|options|endings|alternatives)|mc\d_targets")
MAY_BE_OPTIONS = re.compile(r".*(answer|candidate|choice|option).*")
ONE_OPTION = re.compile(r"(?:option|choice|answer|opt?)_?([a-j])|(?:option|choice|ending|opt)_?(\d+)")
MAY_BE_ONE_OPTION = re.compile(r"(?:answer|ans|sol|solution|candidate)_?(\d+)")
INLINE_LABEL = re.compile(r"(?<!\S)\(?([A-J])[.)]\s")
ASKS_FOR_A_NUMBER = re.compile(r"how many|number|index|position", re.IGNORECASE)
LETTER = re.compile(r"\(?([A-Ja-j])[).]?")
POSITION = re.compile(r"(\d\d?)(?:\.0)?")
WORD = re.compile(r"[^\W_]+")
ROWS_TRIED = 1000


def refuse_hidden_options(
    table: Table, prompts: list[Text], answers: list[str], asked: str | None, placed: Collection[str]
) -> None:
    """`asked` is the prompt's column, and `placed` holds those that the template shows."""
    names = _option_columns(table, prompts, answers, asked)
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
        template = _template_that_shows(names, _mostly(LETTER, answers))
        raise InputError(
            f"{table.place(hidden[0])}: the prompt leaves out the options in "
            f"{', '.join(f'`{name}`' for name in unplaced)}, so the model cannot see them. If it is not meant to, set "
            f'`dataset_allow: [hidden_options]`. Otherwise show them with `prompt_template: "{template}"`.'
        )


def refuse_positions(table: Table, prompts: list[Text], answers: list[str], asked: str | None) -> None:
    """With the gold `2`, a model that names the right option by its letter or its text would be marked wrong."""
    if not _mostly(POSITION, answers):
        return
    names = _option_columns(table, prompts, answers, asked)
    every_rows_options = _options(table, names) if names else map(_inline_options, prompts)
    unexplained, positions, rows = [], 0, 0
    for row, (gold, options) in enumerate(zip(map(str.strip, answers), every_rows_options, strict=True)):
        if not gold or not options or not prompts[row]:
            continue
        rows += 1
        if (position := POSITION.fullmatch(gold)) and int(position[1]) <= len(options):
            positions += 1
            is_an_option = gold in (options if names else _words(*options))
            if not is_an_option and not _is_numbered(prompts[row], int(position[1]), options):
                unexplained.append(row)
    if unexplained and positions * 2 > rows:
        where = ", ".join(f"`{name}`" for name in names) or "the prompt's options"
        raise InputError(
            f"{table.place(unexplained[0])}: the answers, such as `{answers[unexplained[0]]}`, are positions in "
            f"{where}, so the right letter or text would be marked wrong. Name a "
            "column of letters or texts in `dataset_answer_column`. Or ask for the position in `prompt_template`, "
            "saying where the count starts, and set `dataset_allow: [option_positions]`."
        )


def _option_columns(table: Table, prompts: list[Text], answers: list[str], asked: str | None) -> list[str]:
    """One column for each option, or one that holds them all."""
    names = [name for name in table.columns if name != asked]
    if each := _one_column_each(table, names, answers):
        return each
    names += [field for name in table.columns for field in table.fields(name) if field != asked]
    # Without answers, `options` is as likely to hold settings.
    if named := [name for name in names if ALL_OPTIONS.fullmatch(fold(name)) and (answers or fold(name) != "options")]:
        return named[:1]

    # A list under another name holds the options if the answers are labels of its items, which no prompt explains.
    if _mostly(LETTER, answers) and not any("b" in _shown(prompt) for prompt in prompts[:ROWS_TRIED]):
        suspects = names
    elif _mostly(POSITION, answers):
        suspects = [name for name in names if MAY_BE_OPTIONS.fullmatch(fold(name))]
    else:
        return []
    return [name for name in suspects if _is_list_for(table.values(name)[:ROWS_TRIED], answers)][:1]


def _one_column_each(table: Table, names: list[str], answers: list[str]) -> list[str]:
    if len(plain := [name for name in names if ONE_OPTION.fullmatch(fold(name))]) > 1:
        return plain
    # Columns such as `a` and `b`, or `answer1` and `answer2`, are options only if the answers point at them.
    letters = [name for name in names if LETTER.fullmatch(name)]
    if len(letters) > 1 and any(LETTER.fullmatch(gold.strip()) for gold in answers):
        return letters
    is_operand = [name.islower() and not any(map(str.isalpha, as_text(table.values(name)[0]))) for name in letters]
    if len(letters) > 2 and not all(is_operand) and _are_positions(answers, len(letters)):
        return letters
    numbered = [name for name in names if MAY_BE_ONE_OPTION.fullmatch(fold(name))]
    are_labels = len(numbered) > 1 and (_mostly(LETTER, answers) or _are_positions(answers, len(numbered)))
    # They may also be several solutions, which then repeat the answer.
    return numbered if are_labels and not any(list(map(as_text, table.values(n))) == answers for n in numbered) else []


def _are_positions(answers: list[str], options: int) -> bool:
    return _mostly(re.compile("|".join(map(str, range(options + 1)))), answers)


def _mostly(pattern: re.Pattern[str], answers: list[str]) -> bool:
    golds = [gold for gold in map(str.strip, answers) if gold]
    return 2 * sum(bool(pattern.fullmatch(gold)) for gold in golds) > len(golds)


def _is_list_for(cells: list[Any], answers: list[str]) -> bool:
    """Whether most cells are lists of plain values, long enough to have an item with their row's label."""
    fitting = 0
    for cell, gold in zip(cells, map(str.strip, answers), strict=False):
        is_list = isinstance(cell, list) or (isinstance(cell, str) and cell.startswith("["))
        options = _listed(cell) if is_list else []
        if len(options) > 1 and _is_label(gold) and not options[0].startswith(("{", "[")) and gold not in options:
            letter = LETTER.fullmatch(gold)
            fitting += (ord(letter[1].upper()) - ord("A") + 1 if letter else float(gold)) <= len(options)
    return 2 * fitting > len(cells)


def _inline_options(prompt: Text) -> list[str]:
    """Those of a prompt such as `Capital? A. Rome B. Paris`, unless it asks for a number."""
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    parts = INLINE_LABEL.split(text)[1:]  # labels and options in turn
    labels = "".join(parts[::2])
    is_choice = len(labels) > 1 and "ABCDEFGHIJ".startswith(labels) and not ASKS_FOR_A_NUMBER.search(text)
    return parts[1::2] if is_choice else []


def _template_that_shows(names: list[str], by_letter: bool) -> str:
    """A `prompt_template` with the options, labelled as the answers are."""
    if len(names) == 1:
        order = "\\nThese are the options A, B and so on. Answer with a letter." if by_letter else ""
        return f"{{prompt}}\\n{{{names[0]}}}{order}"
    labels = [_label(name) for name in names]
    if by_letter and all(map(str.isdecimal, labels)):
        labels = list(string.ascii_uppercase)
    return "\\n".join(["{prompt}", *(f"{label}. {{{name}}}" for label, name in zip(labels, names, strict=False))])


def _label(column: str) -> str:
    match = ONE_OPTION.fullmatch(fold(column)) or MAY_BE_ONE_OPTION.fullmatch(fold(column)) or LETTER.fullmatch(column)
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
