"""The file that a ledger is kept in: a line for each change, so that a kill cannot spoil it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from threading import RLock

from filelock import FileLock

from rlkit.store.atomic import append_lines, inside, json_object, write_lines, writing

HEADER = {"rlkit_files": 1}
SPARE_LINES = 100

Entries = Mapping[str, frozenset[str]]  # for each name, the contents that rlkit has written under it


@dataclass
class LedgerFile:
    """It remembers what it has parsed, so that a checkpoint costs the same late in a run as early."""

    path: Path
    _text: bytes = b""
    _lines: int = 0
    _has_header: bool = False
    _entries: dict[str, frozenset[str]] = field(default_factory=dict)
    _guard: RLock = field(default_factory=RLock)

    def read(self) -> Entries | None:
        """None if there is no such file, or it is not a ledger's."""
        with self._guard:
            text = self.path.read_bytes() if self.path.is_file() else b""
            if not text.startswith(self._text) or not self._text.endswith(b"\n"):
                self._text, self._lines, self._has_header, self._entries = b"", 0, False, {}
            for line in text[len(self._text) :].splitlines():
                self._apply(json_object(line.strip(b"\0")) or {})
            self._text = text
            return dict(self._entries) if self._has_header else None

    def _apply(self, line: dict) -> None:
        self._lines += 1
        self._has_header |= line == HEADER
        if line.get("content") and inside(name := line.get("file", "")):
            self._entries[name] = self._entries.get(name, frozenset()) | {line["content"]}
        else:
            self._entries.pop(line.get("file", ""), None)

    def add(self, contents: Mapping[str, str | None]) -> None:
        """None takes a name out. Several jobs may add at once, as when a run is scored while it trains."""
        with writing(self.path), FileLock(self.path.with_suffix(".lock")):
            header = [HEADER] if self.read() is None else []
            append_lines(self.path, [*header, *({"file": name, "content": text} for name, text in contents.items())])
            entries = self.read() or {}
            if self._lines > 2 * sum(map(len, entries.values())) + SPARE_LINES:
                lines = ({"file": name, "content": text} for name, texts in entries.items() for text in sorted(texts))
                write_lines(self.path, [HEADER, *lines])


@lru_cache(maxsize=16)
def ledger_file(path: Path) -> LedgerFile:
    return LedgerFile(path)
