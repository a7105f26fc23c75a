"""A look at a run's training data, for a migration that has to know what the run made of it."""

from dataclasses import fields
from typing import Any

from rlkit.common.errors import InputError
from rlkit.data import columns
from rlkit.data.chat import read_prompt
from rlkit.data.data_settings import DataSettings
from rlkit.data.rows import header_names
from rlkit.data.sources import read_tables
from rlkit.data.table import Table
from rlkit.data.template import Template
from rlkit.data.text_files import WrongEncoding
from rlkit.store.migrations import Survey


def survey(recipe: dict[str, Any]) -> Survey:
    """Data that cannot be read gives an empty survey. The error is left to the command that needs the data."""
    settings = DataSettings(**{item.name: recipe[item.name] for item in fields(DataSettings) if item.name in recipe})
    try:
        settings.check()
        table, _ = read_tables(settings, header_names(settings))
        solution, rivals = columns.find_column(table, "solution"), columns.rivals_of_solution(table)
        answers = [solution, *rivals] if solution and rivals else []
        lengths = [(name, columns.mean_length(table, name)) for name in answers]
        return Survey(_has_text_prompts(table, settings), lengths)
    except WrongEncoding as error:
        return Survey(missing_encoding=error.key)
    except InputError:
        return Survey()


def _has_text_prompts(table: Table, settings: DataSettings) -> bool | None:
    names = columns.present(table, [settings.dataset_prompt_column, *columns.USUAL_PROMPTS, *columns.RARER_PROMPTS])
    if settings.prompt_template and "prompt" not in Template(settings.prompt_template).names:
        return True
    if not names:
        return None
    first = next(filter(None, map(read_prompt, table.values(names[0]))), "")
    return isinstance(first, str)
