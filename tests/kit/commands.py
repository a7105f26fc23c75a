"""Run the `rlkit` command, in this process or in real ones."""

import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from tests.kit import warm

ROOT = Path(__file__).parents[2]
REWARDS = """
def digits(completions, **_):
    return [float(sum(character.isdigit() for character in str(text)) > 1) for text in completions]
"""


def write_recipe(folder, model, rewards=REWARDS, **settings):
    """A small recipe with its data and reward beside it. A setting of None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, numbers in (("train", range(10)), ("test", range(20, 26))):
        rows = [{"prompt": f"{number}+1=", "solution": str(number + 1)} for number in numbers]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mine.py").write_text(rewards)
    base = {
        "model_name_or_path": model,
        "dataset_name": "train.jsonl",
        "eval_dataset_name": "test.jsonl",
        "reward_funcs": ["mine.py:digits"],
        "output_dir": str(folder / "run"),
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 6,
        "learning_rate": 0.01,
        "max_steps": 4,
    }
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({k: v for k, v in (base | settings).items() if v is not None}, sort_keys=False))
    return path


def rlkit(*arguments):
    from rlkit.cli.main import main

    return main([str(argument) for argument in arguments])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@cache
def warm_python(**variables):
    return sys.executable if torch.accelerator.is_available() else warm.python(environment(**variables))


def command(*arguments, config=None, module="rlkit", launcher=(), port=None, cold=False):
    """The command line of one process, or of a launch with a shipped accelerate config. `cold` starts Python anew."""
    start = [sys.executable if cold else warm_python()]
    if config:
        port = port or free_port()
        file = config if isinstance(config, Path) else ROOT / "accelerate_configs" / f"{config}.yaml"
        start += ["-m", "accelerate.commands.launch", "--config_file", file, "--main_process_port", port, *launcher]
    return [str(word) for word in (*start, "-m", module, *arguments)]


def environment(**variables):
    # Building a config in this process leaves accelerate's variables behind, which a child must not inherit.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    modules = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": modules, "PATH": path} | variables


def run(words, check=True, cwd=None, **variables):
    """Standard output and standard error together are in `stdout`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900, "cwd": cwd}
    result = subprocess.run(words, env=environment(**variables), check=False, **options)
    assert not check or result.returncode == 0, result.stdout[-6000:]
    return result


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def saved_weights(folder):
    """The policy's and the critic's."""
    files = [*Path(folder).glob("*.safetensors"), *Path(folder).glob("critic/*.safetensors")]
    assert files
    return {(file.parent.name == "critic", name): value for file in files for name, value in load_file(file).items()}


def largest_difference(first, second):
    first, second = saved_weights(first), saved_weights(second)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


if __name__ == "__main__":
    print("statuses", [rlkit(*words) for words in json.loads(sys.argv[1])])
