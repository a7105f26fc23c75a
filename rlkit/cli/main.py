"""The `rlkit` command."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from rlkit.cli.parser import build_parser
from rlkit.common.errors import InputError, RunError
from rlkit.common.fast_imports import importing_libraries
from rlkit.common.secrets import masked
from rlkit.common.terminal import is_main_process, printable
from rlkit.jobs.host import Unfinished, as_command

# The other processes wait this long before they print an error, since the main one probably prints the same.
GRACE_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    parser.add_argument("--version", action="version", version=f"rlkit {version('rlkit-trl')}")
    options, extra = parser.parse_known_args(arguments)
    if extra and not options.takes_overrides:
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}")
    try:
        return _run(options, extra)
    except InputError as error:
        return _fail(str(error), 2)
    except Unfinished as error:
        return error.status
    except RunError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        sys.excepthook = _show_traceback
        raise


def _show_traceback(*error: Any) -> None:
    sys.stderr.write(printable(masked("".join(traceback.format_exception(*error)))))


def _run(options: argparse.Namespace, extra: list[str]) -> int:
    from rlkit.cli.tidy_output import tidy_output
    from rlkit.recipe.flags import parse_overrides

    options.override_words = extra
    options.overrides = parse_overrides(extra)
    with as_command(), tidy_output():
        with importing_libraries():
            command = import_module(f"rlkit.cli.{options.command}_command")
        return command.run(options)


def _fail(message: str, status: int) -> int:
    if not is_main_process():
        time.sleep(GRACE_SECONDS)
    print(f"Error: {printable(masked(message))}", file=sys.stderr, flush=True)
    return status
