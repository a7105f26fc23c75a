"""Which files in a folder rlkit wrote. It deletes and replaces those, and never another."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import translate
from pathlib import Path

from filelock import FileLock, Timeout

from rlkit.common.errors import InputError
from rlkit.store import recognition
from rlkit.store.atomic import digest, write_text, writing
from rlkit.store.ledger_file import Entries, LedgerFile, ledger_file

PRIVATE = ".rlkit"  # rlkit's own subfolder: the record, the lock, and drafts
BY_NAME = "any"
CARD = "README.md"


@dataclass(frozen=True)
class Ledger:
    """Most files are recorded with their content, and become the user's when the user changes them.

    Logs, a run's state and checkpoints are recorded by name, so that rlkit can clear them away when they are damaged.
    """

    folder: Path

    @property
    def private(self) -> Path:
        return self.folder / PRIVATE

    @property
    def _file(self) -> LedgerFile:
        return ledger_file(self.private / "files.jsonl")

    def begin(self) -> None:
        """Make the folder and its record. A new record starts with the files that can be recognised as rlkit's."""
        with writing(self.folder):
            if (entries := self._stored()) is None:
                recognised = self._recognised()
                self.private.mkdir(parents=True, exist_ok=True)
                self._file.add(recognised)
            elif released := self._released(entries):
                self._file.add(dict.fromkeys(released))

    @contextmanager
    def locked(self, other: str = "folder") -> Iterator[None]:
        """The operating system holds the lock, so a killed job leaves none behind."""
        self.begin()
        with writing(self.folder):
            try:
                lock = FileLock(self.private / "lock").acquire(timeout=0)
            except Timeout:
                raise Busy(f"Another job is writing {self.folder}. Stop it, or choose another {other}.") from None
        with lock:
            yield

    def entries(self) -> Entries:
        if (entries := self._stored()) is None:
            entries = {name: frozenset([content]) for name, content in self._recognised().items()}
        if released := self._released(entries):
            return {name: contents for name, contents in entries.items() if name not in released}
        return entries

    def _released(self, entries: Entries) -> set[str]:
        """`rm -r run/*` leaves the record behind. The names of a run that is gone are free for the user's files."""
        has_run = (self.folder / "run.json").exists() or recognition.is_saved_recipe(self.folder / "recipe.yaml")
        if "run.json" not in entries or has_run:
            return set()
        return {name for name, contents in entries.items() if BY_NAME in contents}

    def owned(self, *patterns: str) -> list[str]:
        """The files that are there, are rlkit's, and match a pattern in which `*` also crosses folders."""
        entries = self.entries()
        names = filter(re.compile("|".join(map(translate, patterns))).match, entries) if patterns else ()
        return [name for name in names if self._is_ours(name, entries)]

    def foreign(self, names: Iterable[str]) -> list[str]:
        """The files of the user's that writing these names would replace, or that stand where a folder must be."""
        entries, found = self.entries(), []
        for name in names:
            if os.path.lexists(self.folder / name) and not self._is_ours(name, entries):
                found.append(name)
            parents = [parent.as_posix() for parent in Path(name).parents[:-1]]
            found += [p for p in parents if os.path.lexists(self.folder / p) and not (self.folder / p).is_dir()]
        return sorted(set(found))

    def require_free(self, names: Iterable[str], fix: str = "or choose another folder") -> None:
        if found := self.foreign(names):
            shown = ", ".join(found[:12]) + (f" and {len(found) - 12} more" if len(found) > 12 else "")
            raise Occupied(
                f"{self.folder} holds files that rlkit would replace, and that it did not write or that have been "
                f"changed since: {shown}. Move them away, {fix}."
            )

    def claim(self, name: str) -> Path:
        """The path of a file that is rlkit's by name from now on, to write or append to."""
        self.begin()
        if BY_NAME not in self.entries().get(name, ()):
            self.require_free([name])
            self._record({name: BY_NAME})
        with writing(self.folder / name):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def write_text(self, name: str, text: str) -> None:
        write_text(self.claim(name), text)

    def draft(self, label: str) -> Path:
        return self.private / f"draft-{label}"

    @contextmanager
    def drafting(self, label: str, replaces: Sequence[str] = (), by_name: bool = False) -> Iterator[Path]:
        """An empty folder for any library to write in. Its files then move into the real one, with their subfolders.

        rlkit's earlier files that match `replaces` go. A model card of the user's stays, and takes the place of ours.
        """
        self.begin()
        draft = self.draft(label)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with writing(draft, shown=self.folder):
                draft.mkdir()
                yield draft
                self._publish(draft, replaces, by_name)
        except Occupied as error:
            raise Occupied(f"{error} What was to be saved is in {draft}.") from None
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        shutil.rmtree(draft, ignore_errors=True)

    def remove(self, names: Iterable[str]) -> None:
        """Delete files that `owned` has listed, and the subfolders that this leaves empty.

        If the user has moved a subfolder away and linked to it, only the link goes.
        """
        names = sorted(names, key=lambda name: not _is_seal(name))
        for name in names:
            above = [self.folder / parent for parent in Path(name).parents[-2::-1]]
            with writing(self.folder / name):
                next(filter(Path.is_symlink, above), self.folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.folder / parent).rmdir()
        self._record(dict.fromkeys(names))

    def _publish(self, draft: Path, replaces: Sequence[str], by_name: bool) -> None:
        names = sorted((p.relative_to(draft).as_posix() for p in draft.rglob("*") if p.is_file()), key=_is_seal)
        if not by_name:
            names = [name for name in names if Path(name).name != CARD or name not in self.foreign([name])]
        self.require_free(names)
        for name in names:
            with (draft / name).open("rb+") as file:
                os.fsync(file.fileno())
        self.remove(name for name in self.owned(*replaces) if name not in names or _is_seal(name))
        # Recorded first, so that a kill in between leaves no file of ours that looks like the user's.
        self._record({name: BY_NAME if by_name else digest(draft / name) for name in names})
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self.folder / name)

    def _is_ours(self, name: str, entries: Entries) -> bool:
        path, contents = self.folder / name, entries.get(name)
        if not contents or not path.is_file():
            return False
        return BY_NAME in contents or not path.stat().st_size or digest(path) in contents  # a crash can empty a file

    def _record(self, contents: dict[str, str | None]) -> None:
        if contents:
            self.begin()
            self._file.add(contents)

    def _stored(self) -> Entries | None:
        """None if there is no record yet."""
        if (entries := self._file.read()) is not None:
            return entries
        others = [path for path in (self.private, *self.private.rglob("*")) if path.is_file() and path.stat().st_size]
        if others:
            raise Occupied(
                f"rlkit keeps its records in {self.private}, and {others[0]} is not one that it can read. "
                f"Move {PRIVATE} away, or choose another folder."
            )
        return None

    def _recognised(self) -> dict[str, str]:
        by_name, by_content = recognition.recognised_files(self.folder)
        return dict.fromkeys(by_name, BY_NAME) | {name: digest(self.folder / name) for name in by_content}


class Busy(InputError):
    """A live job holds the folder."""


class Occupied(InputError):
    """A file that is not rlkit's is in the way."""


def _is_seal(name: str) -> bool:
    """These say that their folder is whole, so they are written last and deleted first."""
    return name.endswith(("/complete.json", "/best.json")) or name in ("config.json", "adapter_config.json")
