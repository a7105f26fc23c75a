"""A stand-in for `python -m`, whose processes are forks of one that has already imported the libraries.

They are real processes, with their own arguments, environment, output, signals and exit status, and `accelerate launch`
starts its workers through the same stand-in. But they share one hash seed, and the environment that the imports saw.
"""

import atexit
import json
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PRELOADED = """rlkit.compare.fork_server accelerate.commands.launch torch.distributed.run
    transformers.models.llama.modeling_llama tests.kit.scripted tests.kit.haste""".split()


def python(variables):
    """The stand-in's path. Its server ends with this process."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # a socket's path must be short
    atexit.register(shutil.rmtree, folder)
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-SP", __file__, "ask", str(folder)])} "$@"\n')
    script.chmod(0o755)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-P", __file__, "serve", folder], env=variables, **pipes)
    atexit.register(server.communicate)
    assert b"ready\n" in server.stdout
    return script


def ask(folder, words):
    """Have the server fork, pass signals on to the fork, and end as it does."""
    if "-m" not in words[:2]:
        os.execv(sys.executable, [sys.executable, *words])
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"{folder}/socket")
        socket.send_fds(line, [b"\n"], [0, 1, 2])
        line.sendall(json.dumps([words[words.index("-m") + 1 :], os.getcwd(), dict(os.environ)]).encode() + b"\n")
        replies = map(int, line.makefile())
        pid = next(replies)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        status = next(replies)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(folder):
    """Returns only in a fork, with its request."""
    from rlkit.cli.tidy_output import tidy_output
    from rlkit.common.fast_imports import importing_libraries

    os.environ["DS_ACCELERATOR"] = "cpu"
    with tidy_output(), importing_libraries():
        for name in PRELOADED:
            import_module(name)
    listener = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
    print("ready", flush=True)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    while True:
        line = listener.accept()[0]
        streams = socket.recv_fds(line, 1, 3)[1]
        request = json.loads(line.makefile().readline())
        if not (pid := os.fork()):
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
        for stream in streams:
            os.close(stream)
        if not pid:
            threading.Thread(target=die_with_the_asker, args=[line], daemon=True).start()
            return request
        threading.Thread(target=tell_the_asker, args=[line, pid], daemon=True).start()


def die_with_the_asker(line):
    line.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


def tell_the_asker(line, pid):
    with line, suppress(BrokenPipeError):
        line.sendall(b"%d\n" % pid)
        line.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    role, folder, *words = sys.argv[1:]
    if role == "ask":
        ask(folder, words)
    sys.argv[:], directory, variables = serve(folder)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # so that it is read from TMPDIR again
    sys.executable = f"{folder}/python"
    sys.stdout.reconfigure(line_buffering=True)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
