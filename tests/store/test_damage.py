"""Damaged files, writes that fail, and what a resume must bring back."""

import json
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch

from rlkit.store import checkpoints
from rlkit.store.run_folder import RunFolder
from tests.kit import stored
from tests.kit.commands import largest_difference, lines, rlkit, write_recipe


@pytest.fixture(scope="module")
def whole(tmp_path_factory, tiny_llama):
    """A finished run with checkpoints 2 and 4."""
    folder = tmp_path_factory.mktemp("whole")
    assert rlkit("train", write_recipe(folder, tiny_llama, save_steps=2, optim="adamw_torch")) == 0
    return folder / "run"


@pytest.fixture
def run(whole, tmp_path):
    """A copy that was killed after its last checkpoint."""
    folder = shutil.copytree(whole, tmp_path / "run")
    RunFolder(folder).update(status="running", steps=None)
    return folder


def train(run, whole, *flags):
    return rlkit("train", whole.parent / "recipe.yaml", "--output_dir", run, *flags)


def zero(path, start=0.5, stop=0.6):
    data = bytearray(path.read_bytes())
    span = slice(int(len(data) * start), int(len(data) * stop))
    data[span] = bytes(span.stop - span.start)
    path.write_bytes(data)


@pytest.mark.parametrize(("name", "span"), [("model.safetensors", ()), ("optimizer.pt", (0, 1)), ("complete.json", ())])
def test_zeroed_bytes_fall_back_on_the_checkpoint_before(run, whole, capsys, name, span):
    zero(run / "checkpoint-4" / name, *span)
    blocks_scoring = name != "optimizer.pt"
    assert rlkit("eval", run / "checkpoint-4") == (2 if blocks_scoring else 0)
    assert train(run, whole) == 0
    printed = capsys.readouterr()
    assert "checkpoint-2." in printed.out and printed.err.count(f"checkpoint-4/{name}") == 1 + blocks_scoring
    assert largest_difference(run, whole) == 0 and checkpoints.damage(run / "checkpoint-4") is None


def test_when_every_checkpoint_is_damaged_nothing_is_wiped(run, whole, capsys):
    for step in (2, 4):
        zero(run / f"checkpoint-{step}" / "model.safetensors")
    assert train(run, whole) == 2 and "no whole checkpoint" in capsys.readouterr().err
    assert len(lines(run / "metrics.jsonl")) == 4
    assert train(run, whole, "--overwrite") == 0 and largest_difference(run, whole) == 0


@pytest.mark.parametrize("name", ["optimizer.pt", "rlkit_state.pt", "trainer_state.json", "model.safetensors"])
def test_format_1_has_no_digests_but_a_zeroed_file_is_still_found(tmp_path, name):
    folder = shutil.copytree(stored.FOLDER / "format_1", tmp_path / "checkpoint-1")
    assert checkpoints.damage(folder) is None
    zero(folder / name, *((0.5, 0.6) if name == "rlkit_state.pt" else (0, 1)))
    assert name in checkpoints.damage(folder)


@pytest.mark.parametrize("line", ["", "\0" * 40, "[1]", '{"step": 2, "rew'])
def test_a_damaged_line_of_a_log_is_skipped_with_a_note(run, whole, capsys, line):
    first, *others = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([first, line, *others]) + "\n")
    assert rlkit("report", run) == train(run, whole) == 0
    assert capsys.readouterr().err.count("metrics.jsonl: skipped 1 damaged or blank line, first line 2") == 2
    assert [record["step"] for record in lines(run / "metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["run.json", "eval.json"])
def test_an_empty_state_file_blocks_nothing(run, whole, capsys, name):
    (run / name).write_text("")
    assert rlkit("report", run) == train(run, whole) == 0 and f"{name} is damaged" in capsys.readouterr().err
    assert json.loads((run / "run.json").read_text())["status"] == "finished"


def test_without_its_records_an_empty_run_json_is_named_and_overwrite_works(run, whole, capsys):
    shutil.rmtree(run / ".rlkit")
    (run / "run.json").write_text("")
    assert rlkit("report", run) == 0 and "is skipped" in capsys.readouterr().err
    assert train(run, whole) == 2 and "run.json is damaged" in capsys.readouterr().err
    assert train(run, whole, "--overwrite") == 0 and largest_difference(run, whole) == 0


@contextmanager
def file_size_limit(size):
    """As `ulimit -f` sets it."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("size", "name"),
    [(3000, "recipe.yaml"), (15_000, "checkpoint-2/model.safetensors"), (40_000, "checkpoint-2/optimizer.pt")],
)
def test_a_write_that_fails_is_one_message_and_the_run_goes_on_afterwards(tmp_path, whole, capsys, size, name):
    """`capsys` keeps the output in memory, where the limit does not reach it."""
    with pytest.MonkeyPatch.context() as patch, file_size_limit(size):
        errors = []
        patch.setattr("rlkit.cli.main._fail", lambda message, status: errors.append((status, message)))
        train(tmp_path / "run", whole)
    [(status, message)] = errors
    assert status == 1 and message.startswith(f"{tmp_path / 'run' / name} cannot be written: File too large.")
    assert not list(tmp_path.glob("run/.rlkit/draft*"))
    assert train(tmp_path / "run", whole) == 0 and largest_difference(tmp_path / "run", whole) == 0


def test_a_resume_between_two_logs_gives_the_uninterrupted_line(tmp_path, tiny_llama):
    settings = {"algorithm": "ppo", "logging_steps": 4, "save_steps": 3, "max_steps": 8, "log_completions": True}
    recipe = write_recipe(tmp_path, tiny_llama, **settings)
    assert rlkit("train", recipe) == 0
    start = ["--resume_from_checkpoint", tmp_path / "run" / "checkpoint-3", "--output_dir", tmp_path / "resumed"]
    assert rlkit("train", recipe, *start) == 0
    for first, second in zip(*(lines(tmp_path / name / "metrics.jsonl") for name in ("run", "resumed")), strict=True):
        assert first.keys() == second.keys() and len(first) > 45
        assert all(second[name] == first[name] for name in first if "time" not in name and name != "seconds")
    assert torch.load(tmp_path / "run" / "checkpoint-3" / "rlkit_state.pt")["logs"]["since"] == 0


@pytest.mark.parametrize("chat", [False, True])
def test_of_a_huge_row_only_the_start_is_tokenized(tmp_path, tiny_llama, capsys, monkeypatch, chat):
    from transformers import PreTrainedTokenizerFast

    recipe, sizes, usual = (
        write_recipe(tmp_path, tiny_llama, use_chat_template=chat),
        [],
        PreTrainedTokenizerFast.__call__,
    )
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "ab " * 3_000_000, "solution": "1"}) + "\n")
    monkeypatch.setattr(
        PreTrainedTokenizerFast,
        "__call__",
        lambda self, texts, **k: sizes.extend(map(len, texts)) or usual(self, texts, **k),
    )
    assert rlkit("check", recipe) == 0 and "Left out 1 row with a prompt too long" in capsys.readouterr().err
    assert 0 < sum(sizes) < 10_000


def test_a_checkpoint_without_its_optimizer_is_still_a_model(run, capsys):
    (run / "checkpoint-2" / "optimizer.pt").unlink()
    assert rlkit("eval", run / "checkpoint-2", "--k", 1) == 0
    zero(run / "checkpoint-2" / "model.safetensors")
    assert rlkit("eval", run / "checkpoint-2", "--k", 1) == 2 and "model.safetensors" in capsys.readouterr().err


def test_emptied_weights_and_a_cut_off_recipe_are_named_and_can_be_overwritten(run, whole, capsys):
    RunFolder(run).update(status="finished")
    (run / "model.safetensors").write_bytes(b"")
    assert rlkit("eval", run, "--k", 1) == 2 and "are damaged" in capsys.readouterr().err
    (run / "recipe.yaml").write_text("".join((run / "recipe.yaml").read_text().splitlines(keepends=True)[:5]))
    assert train(run, whole) == 2 and "recipe.yaml is damaged" in capsys.readouterr().err
    assert train(run, whole, "--overwrite") == 0 and largest_difference(run, whole) == 0
