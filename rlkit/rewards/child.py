"""A child process that judges model text, and can be lost without harm. Safe to call from any thread."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any


class Child:
    """Serves `reply` of a file in this folder. It starts on first use, and again after it has run out of time."""

    def __init__(self, file: str, library: str, cpu_seconds: float) -> None:
        self._arguments = [str(Path(__file__).with_name(name)) for name in ("server.py", file)] + [str(cpu_seconds)]
        self._library = library
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self.disown)

    def ask(self, *request: Any) -> Any:
        """None where the process ran out of time or memory."""
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                reply = self._process.stdout.readline()
            finally:
                # Also after Ctrl-C: a late reply would be taken for that of the next question.
                if not reply:
                    self.stop()
            return json.loads(reply) if reply else None

    def _start(self) -> None:
        self.stop()
        # A script, not multiprocessing, which would import the user's `__main__` again. Its own session keeps Ctrl-C
        # from it, and -P keeps this folder's modules from shadowing others.
        command = [sys.executable, "-P", *self._arguments]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self._process.stdout
        if self._process.stdout.readline() != b"ready\n":
            raise RuntimeError(f"The answer checker did not start. Check that `import {self._library}` works.")

    def stop(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            with suppress(OSError), process:
                process.kill()

    def disown(self) -> None:
        """After a fork, leave the child to the parent: an open copy of its input would keep it alive."""
        if self._process and self._process.stdin and self._process.stdout:
            self._process.stdin.close()
            self._process.stdout.close()
        self._lock, self._process = threading.Lock(), None
