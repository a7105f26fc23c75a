"""Bounds on a data file, far above real use, so that a wrong file is refused before it fills the memory."""

MAX_TEXT_BYTES = 2 * 1024**3
MAX_ROW_CHARACTERS = 10_000_000
MAX_COLUMNS = 1000
MAX_NESTING = 32
MAX_TITLE_ROWS = 50
