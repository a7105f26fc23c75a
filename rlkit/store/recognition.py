"""Recognise rlkit's own files in a folder that has no ledger, such as one that rlkit 0.1.0 wrote."""

from pathlib import Path

from rlkit.store.atomic import checkpoints_in, inside, read_json
from rlkit.store.file_names import ADAPTER, RECIPE_HEADER, RUN_FILES, TOKENIZER, TRAINING_STATE, WHOLE_MODEL

PICKLED_GAE = b"X\x03\x00\x00\x00gae"  # the value of `advantage` that needs a critic
FIGURES = ("differences", "curves_step", "curves_sampled_tokens", "curves_seconds", "reward_against_kl", "cost")
# How each file of a report begins.
REPORT = {
    "summary.csv": b"name,settings,n,mean,low,high,difference,",
    "samples.csv": b"prompt,model,completion,reward\r\n",
}


def recognised_files(folder: Path) -> tuple[list[str], list[str]]:
    """Two lists: the state, logs and checkpoints, which rlkit owns by name, and the results, owned until edited."""
    state, results = [], _report(folder)
    facts = read_json(folder / "run.json")
    is_run = {"format_version", "status"} <= facts.keys()
    if (folder / "run.json").is_file() and not _start(folder / "run.json").strip(b"\0"):  # emptied by a crash
        is_run = is_saved_recipe(folder / "recipe.yaml")
    if is_run:
        state += _matching(folder, *RUN_FILES)
        for scores in folder.glob("evaluations/scores-*.json"):
            if {"answers", "scores"} <= read_json(scores).keys():
                results += [scores, *_matching(scores.parent, f"answers-{scores.stem.removeprefix('scores-')}.jsonl")]
    state += _checkpoints(folder, is_run, stopped=is_run and facts.get("status") != "finished")
    if _has_our_arguments(folder):
        results += _model(folder)
    if _has_our_arguments(folder / "best") and (folder / "best" / "best.json").is_file():
        results += [*_model(folder / "best"), folder / "best" / "best.json"]
    if state or _has_our_arguments(folder):
        state += _matching(folder, "completions/completions_?????.parquet")
    manifest = read_json(folder / "sweep.json")
    if {"format_version", "arms", "seeds"} <= manifest.keys():
        logs = [f"{arm['folder']}/seed-*.log" for arm in manifest["arms"] if inside(arm["folder"])]
        state += _matching(folder, "sweep.json", *logs)
    return _names(folder, state), _names(folder, results)


def is_saved_recipe(path: Path) -> bool:
    return _start(path).startswith(RECIPE_HEADER.encode())


def _checkpoints(folder: Path, is_run: bool, stopped: bool) -> list[Path]:
    """The last one of a run that was `stopped` may have been cut off before any file of it named rlkit."""
    checkpoints, found = checkpoints_in(folder), []
    for checkpoint in checkpoints:
        manifest = read_json(checkpoint / "complete.json")
        cut_off = stopped and checkpoint == checkpoints[-1] and not (checkpoint / "trainer_state.json").exists()
        if "format_version" in manifest and isinstance(manifest.get("files"), dict):
            found += [checkpoint / name for name in (*manifest["files"], "complete.json") if inside(name)]
        elif cut_off or (is_run and _has_our_arguments(checkpoint)):
            found += _matching(checkpoint, *ADAPTER, *WHOLE_MODEL, *TOKENIZER[:3], *TRAINING_STATE)
    return found


def _model(folder: Path) -> list[Path]:
    """Beside an adapter, a `config.json` is not rlkit's, and nor is `critic/` beside a model that had no critic."""
    weights = ADAPTER if (folder / ADAPTER[0]).is_file() else WHOLE_MODEL
    had_critic = PICKLED_GAE in _start(folder / "training_args.bin", 1 << 16)
    critic = [f"critic/{name}" for name in (*ADAPTER, *weights)] if had_critic else []
    return _matching(folder, *weights, *TOKENIZER[:3], "training_args.bin", *critic)


def _report(folder: Path) -> list[Path]:
    if not {"metric", "arms", "main_effects"} <= read_json(folder / "summary.json").keys():
        return []
    tables = [folder / name for name, start in REPORT.items() if _start(folder / name).startswith(start)]
    page = [folder / "report.html"] if b" - rlkit report</title>" in _start(folder / "report.html") else []
    figures = _matching(folder, *(f"figures/{name}.png" for name in FIGURES))
    return [folder / "summary.json", *tables, *page, *(path for path in figures if b"Matplotlib" in _start(path))]


def _has_our_arguments(folder: Path) -> bool:
    """The pickled arguments beside a model name their class."""
    return b"rlkit." in _start(folder / "training_args.bin")


def _start(path: Path, size: int = 1024) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _names(folder: Path, paths: list[Path]) -> list[str]:
    return list(dict.fromkeys(path.relative_to(folder).as_posix() for path in paths if path.is_file()))
