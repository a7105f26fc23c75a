"""Turn a table's rows into prompts and answers."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
from datasets import Dataset

from rlkit.common.errors import InputError, nearest
from rlkit.data import columns
from rlkit.data.chat import Text, is_message, read_prompt, split_reply
from rlkit.data.commas import refuse_doubtful_commas, with_points
from rlkit.data.data_settings import AUTO, DataSettings
from rlkit.data.multiple_choice import refuse_hidden_options, refuse_positions
from rlkit.data.table import Table, as_arrow, as_dataset, as_text, fold, without_nulls
from rlkit.data.template import Template

EMPTY_PROMPT = "left out {} with an empty prompt"
EMPTY_ANSWER = "left out {} with an empty answer"
EMPTY_PLACEHOLDER = "`prompt_template` was filled with an empty cell in {}"
REPLY_REMOVED = "removed the final assistant turn from {}"
NO_REPLY = "`continue_final_message` finds no final assistant turn in {}, so a new turn starts there"
SYSTEM_REPLACED = "`system_prompt` replaces the system message of {}"
WRITTEN_LIST = re.compile(r"""\[(?:'[^']*'|"[^"]*")\]""")


@dataclass(frozen=True)
class Use:
    """What the model and the rewards of a run mean for its rows."""

    chat_model: bool = False  # Text is sent as a user message, unless the settings say otherwise.
    is_templated: Callable[[str], bool] = lambda text: False  # Whether a text has been through the chat template.
    json_answers: bool = False  # An answer is a JSON value, and may be a list or an object.


@dataclass(frozen=True)
class Rows:
    """A choice of a table's rows. `prompts` and `solutions` cover the whole table; `kept` indexes them."""

    table: Table
    prompts: list[Text]
    solutions: list[str] | None
    others: dict[str, str]
    kept: list[int]

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompts[self.kept[0]], list)

    def only(self, kept: list[int]) -> Self:
        return replace(self, kept=kept)

    def dataset(self) -> Dataset:
        data = {"prompt": _prompt_array([self.prompts[row] for row in self.kept])}
        if self.solutions is not None:
            data["solution"] = pa.array([self.solutions[row] for row in self.kept])
        for passed, name in self.others.items():
            column = self.table.arrow(name)
            data[passed] = column if len(self.kept) == len(column) else _take(column, self.kept)
        return as_dataset(data)


def _prompt_array(prompts: list[Text]) -> pa.Array | pa.ChunkedArray:
    """Arrow's own types are quicker to read, but would give every message the keys of all the others."""
    plain = all(isinstance(prompt, str) or all(len(message) == 2 for message in prompt) for prompt in prompts)
    return pa.array(prompts) if plain else as_arrow(prompts)


def _take(column: pa.Array | pa.ChunkedArray, rows: list[int]) -> pa.ChunkedArray:
    """Take ascending rows a block at a time: at once, Arrow joins all chunks and overflows on 2 GB of text."""
    blocks = defaultdict(list)
    for row in rows:
        blocks[row - row % 1024].append(row % 1024)
    parts = [pa.chunked_array(column.slice(start, 1024).take(block)) for start, block in blocks.items()]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks])


def report(table: Table, event: str, rows: list[int]) -> str:
    """A note on what happened to some rows. `event` has `{}` where their number goes."""
    count = f"{len(rows):,} row{'' if len(rows) == 1 else 's'}"
    return f"{event.format(count)} (first: {table.place(min(rows))})."


def header_names(settings: DataSettings) -> set[str]:
    """The folded names that mark a row of a file as its header."""
    named = [settings.dataset_prompt_column, *_template(settings).names]
    if settings.dataset_answer_column and settings.dataset_answer_column != AUTO:
        named.append(settings.dataset_answer_column)
    known = (*columns.USUAL_PROMPTS, *columns.RARER_PROMPTS, *columns.USUAL_ANSWERS, *columns.RARER_ANSWERS)
    return {fold(name) for name in ("prompt", "solution", *named, *known)}


def make_rows(
    table: Table, settings: DataSettings, notes: list[str], continued: bool, blank: Text | None, use: Use
) -> Rows:
    """The table's usable rows, of which there is at least one. What was guessed or left out goes into `notes`.

    `blank` stands in for the prompts of a table that has none, and says that an environment will add to them.
    """
    notes.extend(table.notes)
    if not table.columns:
        raise InputError(f"{table.name} has no rows. Add some, or name other data.")
    columns.refuse_images(table)
    template = _template(settings)
    optional = blank is not None and not settings.prompt_template
    prompt_column = _prompt_column(table, settings, notes, optional) if "prompt" in template.names else None
    is_blank = optional and not prompt_column
    if not len(table):
        raise InputError(f"{table.name} has a header but no rows. Add some, or name other data.")
    answer_column = _answer_column(table, settings, notes)
    if continued and answer_column and answer_column == prompt_column:
        raise InputError(
            f"{table.name}: `continue_final_message` would show the model the final turn of `{answer_column}`, which "
            "is the answer. Remove it from `chat_template_kwargs`, or set another `dataset_answer_column`."
        )
    placed = {name: _placeholder_column(table, name) for name in template.names if name != "prompt"}
    if answer_column and not settings.allows("shown_answer"):
        _refuse_shown_answer(answer_column, placed.values())
    values = {name: table.values(column) for name, column in placed.items()}
    cells = table.values(prompt_column) if prompt_column else [None] * len(table)
    answers = _answers(table, answer_column, settings, use.json_answers, notes) if answer_column else None

    prompts: list[Text] = []
    kept = []
    events: dict[str, list[int]] = defaultdict(list)
    for row, cell in enumerate(cells):
        happened: list[str] = []
        try:
            texts = {name: as_text(column[row]) for name, column in values.items()}
            if not all(texts.values()):
                happened.append(EMPTY_PLACEHOLDER)
            source = read_prompt(cell)
            prompt = _prompt(source, texts, template, settings, continued, use, happened)
        except InputError as error:
            raise InputError(f"{table.place(row)}: {error}") from None
        prompts.append(blank or "" if is_blank else prompt)
        if not prompt and not is_blank:
            happened = [EMPTY_PROMPT]
        elif answers is not None and not answers[row].strip():
            happened = [EMPTY_ANSWER]
        else:
            kept.append(row)
            if type(prompts[row]) is not type(prompts[kept[0]]):
                raise InputError(f"{table.place(row)}: {mixed(prompts[row], prompts[kept[0]], use)}")
        for event in happened:
            events[event].append(row)

    reports = [report(table, event, rows) for event, rows in events.items()]
    if not kept:
        raise InputError(
            f"{table.name} has no usable rows: {' '.join(reports)} Check `dataset_prompt_column` and "
            "`dataset_answer_column`; set the second to null to train without answers."
        )
    notes.extend(text[0].upper() + text[1:] for text in reports)
    others = columns.other_columns(table, (prompt_column, answer_column), answers is not None, notes)
    if blank is None:  # An environment may show the options itself.
        if not settings.allows("hidden_options"):
            refuse_hidden_options(table, prompts, answers or [], prompt_column, placed.values())
        if answers and not settings.allows("option_positions"):
            refuse_positions(table, prompts, answers, prompt_column)
    if answers and settings.dataset_decimal_comma is None and not use.json_answers:
        refuse_doubtful_commas(table, answers)
    return Rows(table, prompts, answers, others, kept)


def mixed(first: Text, second: Text, use: Use) -> str:
    """What to say where one of two prompts is text and the other a chat."""
    if use.is_templated(first if isinstance(first, str) else str(second)):
        return (
            "some prompts have been through the chat template already, and others have not. Take the template's "
            "tokens out of them, or send all as they are with `use_chat_template: false`. If the tokens are part of "
            "the questions, set `dataset_allow: [double_template]`."
        )
    return "text and chat prompts are mixed. Set `use_chat_template: true`."


def _refuse_shown_answer(answer_column: str, placed: Collection[str]) -> None:
    for name in placed:
        if name in (answer_column, answer_column.rpartition(".")[0]) or fold(name) == "solution":
            raise InputError(
                f"`{{{name}}}` in `prompt_template` shows the model the answer. Write `{{{{{name}}}}}` to keep it as "
                "text, or set `dataset_allow: [shown_answer]` if the model is meant to see it."
            )


def _template(settings: DataSettings) -> Template:
    return Template(settings.prompt_template or "{prompt}")


def _prompt_column(table: Table, settings: DataSettings, notes: list[str], optional: bool) -> str | None:
    wanted = settings.dataset_prompt_column
    found = columns.find_column(table, wanted)
    if not found and wanted == DataSettings.dataset_prompt_column:
        found = columns.guess_column(table, columns.USUAL_PROMPTS, "prompt", notes)
        found = found or columns.guess_column(table, columns.RARER_PROMPTS, "prompt", notes)
        if not found and optional:
            notes.append(
                f"{table.name} has no prompt column, so the prompts are what the environment's `reset` returns."
            )
            return None
    if not found:
        fix = "Set `dataset_prompt_column` to one of them, or add a header if the file has none."
        raise columns.missing_column(table, wanted, fix)
    return found


def _answer_column(table: Table, settings: DataSettings, notes: list[str]) -> str | None:
    wanted = settings.dataset_answer_column
    if not wanted:
        return None
    choosing = wanted == AUTO
    wanted = "solution" if choosing else wanted
    if found := columns.find_column(table, wanted):
        return columns.shortest_answer(table, found, notes) if choosing else found
    if wanted != "solution":
        raise columns.missing_column(table, wanted, "Set `dataset_answer_column` to one of them, or to null.")
    found = columns.guess_column(table, columns.USUAL_ANSWERS, "answer", notes)
    if not found and choosing:
        found = columns.guess_column(table, columns.RARER_ANSWERS, "answer", notes)
    if not found and (hint := nearest(wanted, table.columns) or nearest("answer", table.columns)):
        notes.append(f"{table.name} has no answer column.{hint} If so, name it in `dataset_answer_column`.")
    return found


def _placeholder_column(table: Table, name: str) -> str:
    if found := columns.find_column(table, name):
        return found
    fix = f"Correct `{{{name}}}` in `prompt_template`, or write `{{{{{name}}}}}` to keep it as text."
    raise columns.missing_column(table, name, fix)


def _prompt(
    source: Text,
    texts: dict[str, str],
    template: Template,
    settings: DataSettings,
    continued: bool,
    use: Use,
    happened: list[str],
) -> Text:
    """What the policy is given for one row; empty if the row asks nothing."""
    if isinstance(source, str):
        asked = source if "prompt" in template.names else "".join(texts.values())
        if not asked.strip():
            return ""
        text = template.fill({**texts, "prompt": source}) if settings.prompt_template else source
        as_chat = use.chat_model if settings.use_chat_template is None else settings.use_chat_template
        if not as_chat and not settings.system_prompt:
            return text
        if not settings.allows("double_template") and (use.is_templated(text) or use.is_templated(source)):
            if settings.system_prompt:
                raise InputError(
                    "the prompt has been through the chat template already, so `system_prompt` cannot be added. "
                    "Remove that key, or take the template's tokens out of the prompts. If they are part of the "
                    "questions, set `dataset_allow: [double_template]`."
                )
            return text
        messages = [{"role": "user", "content": text}]
    else:
        if settings.use_chat_template is False:
            raise InputError(
                "the prompt is chat messages, but `use_chat_template` is false. Remove that key, or set it to null."
            )
        messages = source if continued else split_reply(source)[0]
        if len(messages) < len(source):
            happened.append(REPLY_REMOVED)
        question = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if question is None or not question["content"].strip():
            return ""
        question["content"] = template.fill({**texts, "prompt": question["content"]})
    if continued and messages[-1]["role"] != "assistant":
        happened.append(NO_REPLY)
    if settings.system_prompt:
        if messages[0]["role"] == "system":
            happened.append(SYSTEM_REPLACED)
            messages = messages[1:]
        messages = [{"role": "system", "content": settings.system_prompt}, *messages]
    return messages


def _answers(table: Table, name: str, settings: DataSettings, as_json: bool, notes: list[str]) -> list[str]:
    cells, answers = table.values(name), []
    if as_json:
        _refuse_filled_objects(table, name)
        return [_solution(cell) if _is_chat(cell) else as_text(cell) for cell in cells]
    # A table can hold a list only as text. Unless every row has one, the brackets are part of the answer.
    if table.delimiter and any(cells) and all(map(_is_written_list, filter(None, cells))):
        notes.append(f"{table.name}: each cell of `{name}` is a list of one answer, so its brackets are left out.")
        cells = [cell[2:-2].replace("\\\\", "\\") for cell in cells]
    for row, cell in enumerate(cells):
        try:
            answer = _solution(columns.unwrapped(cell))
        except InputError as error:
            raise InputError(f"{table.place(row)}: {error}") from None
        # A number in a typed file has a decimal point, whatever the texts beside it have.
        if settings.dataset_decimal_comma and isinstance(columns.unwrapped(cell), str | list):
            answer = with_points(answer)
        answers.append(answer)
    return answers


def _refuse_filled_objects(table: Table, name: str) -> None:
    """A typed column gives each object the keys of all the others, as nulls, which cannot be told from real ones."""
    column = table.columns.get(name, table.columns.get(name.rpartition(".")[0]))
    if isinstance(column, pa.ChunkedArray) and "struct<" in str(column.type):
        for row, cell in enumerate(table.values(name)):
            if not _is_chat(cell) and without_nulls(cell) != cell:
                raise InputError(
                    f"{table.place(row)}: the answer has null fields, which Parquet and Arrow also make of absent "
                    f"ones. Store `{name}` as JSON text, or the rows as JSON Lines."
                )


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(is_message(item) and "content" in item for item in cell)


def _is_written_list(cell: Any) -> bool:
    return isinstance(cell, str) and bool(WRITTEN_LIST.fullmatch(cell))


def _solution(cell: Any) -> str:
    """An answer as text. In a column of chat messages it is the final assistant turn."""
    if isinstance(cell, dict | bytes) or (isinstance(cell, list) and not all(map(is_message, cell))):
        raise InputError(
            f"the answer is {as_text(cell)[:60]}, not one text or number. Point `dataset_answer_column` at another "
            "column or a field (`column.field`), use the reward `json_match`, or set the key to null to pass the "
            "column to your reward function as it is."
        )
    answer = read_prompt(cell)
    return answer if isinstance(answer, str) else split_reply(answer)[1]
