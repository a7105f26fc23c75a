"""Hostile output, threads, and the life of the process that runs math-verify."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rlkit.rewards import accuracy, arithmetic_steps, format, tag_count

ROOT = Path(__file__).parents[2]
TOWER = "\\boxed{5^{5^{5^{5^5}}}}"
PRELUDE = """
import glob, os, signal, sys, threading
from rlkit.rewards import accuracy

def children():
    return [pid for file in glob.glob("/proc/self/task/*/children") for pid in open(file).read().split()]
"""
needs_proc = pytest.mark.skipif(not any(Path("/proc/self/task").glob("*/children")), reason="lists processes in /proc")


def run(tmp_path, script):
    (tmp_path / "main.py").write_text(PRELUDE + script)
    result = subprocess.run(
        [sys.executable, tmp_path / "main.py"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
    )
    assert result.stderr == ""
    return result.stdout.split()


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_endless_sums_score_zero_from_a_thread_and_the_next_answer_is_checked():
    completions = ["5^5^5^5^5", TOWER, "\\boxed{(10^{10})!}", "\\boxed{" + "(" * 900 + "7" + ")" * 900 + "}"]
    with ThreadPoolExecutor(1) as pool:
        rewards = pool.submit(accuracy, [*completions, "\\boxed{\\sqrt{25}}"], [5] * 5).result(timeout=120)
    assert rewards == [0, 0, 0, 0, 1]


def test_threads_get_their_own_verdicts():
    def check(n):
        return accuracy([f"\\boxed{{\\sqrt{{{n * n}}}}}"], [n + n % 2])[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(check, range(10, 30), timeout=120)) == [1, 0] * 10


PIECES = [
    *"9 {}()$#.,-*=\\^\n\x00\ud800a",
    *["1,", ",000", "1 ", "1+", "1=", "9^", "1 or ", "\\(", "\\[", "<<", "$1", "\\boxed{", "\\boxed{1}", "\\frac{"],
    *["\\text{", "<answer>", "</answer>", "<think>", "#### ", "#### 1\n", "A: 1\n", "answer is ", "answer is 1 "],
]


@pytest.mark.parametrize("piece", PIECES, ids=ascii)
def test_long_repetition_does_not_hang_any_reward(piece):
    run_on = piece * (60_000 // len(piece))
    texts = [run_on, f"\\boxed{{2{run_on}3}}", f"2 = 3{run_on}x"]
    assert accuracy(texts, [18] * 3) == [0, 0, 0]
    assert set(format(texts) + tag_count(texts)) <= {0, 0.25, 1}
    assert 1 not in arithmetic_steps([texts])[0]


def test_an_answer_is_found_among_megabytes():
    assert accuracy(["9" * 2_000_000, "\\boxed{18}" + " " * 2_000_000], [18, 18]) == [0, 1]


@needs_proc
def test_plain_numbers_need_no_process_and_no_heavy_import(tmp_path):
    script = """
import rlkit.rewards.registry
print(*accuracy(["57.", "570", "#### $57", "5/7", "", "It is", "5 7"], ["57"] * 7))
print(*children(), *{"torch", "trl", "sympy"} & set(sys.modules))
"""
    assert run(tmp_path, script) == ["1.0", "0.0", "1.0", "0.0", "0.0", "0.0", "0.0"]


@needs_proc
def test_worker_survives_ctrl_c_and_does_not_run_the_main_script(tmp_path):
    script = """
print("started", *accuracy(["$2^2$"], [4]))
before = children()
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(os.getpid(), signal.SIGINT)
print(*accuracy(["$2^3$"], [8]), children() == before)
"""
    assert run(tmp_path, script) == ["started", "1.0", "1.0", "True"]


def test_an_interrupted_check_leaves_no_stale_verdict(tmp_path):
    script = f"""
accuracy(["$2^2$"], [4])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    accuracy([{TOWER!r}], [4])
except KeyboardInterrupt:
    print(*accuracy(["$2^3$"], [8]))
"""
    assert run(tmp_path, script) == ["1.0"]


def test_a_forked_process_checks_on_its_own(tmp_path):
    script = """
accuracy(["$2^2$"], [4])
if os.fork():
    os.wait()
print(*accuracy(["$2^3$"], [8]))
"""
    assert run(tmp_path, script) == ["1.0", "1.0"]


@needs_proc
@pytest.mark.parametrize("last_answer", ["4", TOWER], ids=["idle", "busy"])
def test_worker_ends_when_its_parent_is_killed(tmp_path, last_answer):
    script = f"""
accuracy(["$2^2$"], [4])
print(*children(), flush=True)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
accuracy([{last_answer!r}], [4])
"""
    [worker] = run(tmp_path, script)
    deadline = time.monotonic() + 60
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(worker)
