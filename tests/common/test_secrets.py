"""No credential is stored, uploaded, printed or shown to a tracker."""

import copy
import dataclasses
import json
import pickle
import subprocess
import time
import zipfile

import pytest
import yaml
from huggingface_hub import HfApi
from peft import LoraConfig
from pyarrow import parquet

from rlkit import GRPOConfig
from rlkit.common.errors import InputError, RunError
from rlkit.common.secrets import conceal, masked, reveal, without_secrets
from rlkit.store import checkpoints
from rlkit.store.public import public_settings
from tests.kit.commands import REWARDS, command, environment, rlkit, run, warm_python, write_recipe
from tests.kit.hub import mock_hub
from tests.kit.models import save_tiny, tiny
from tests.kit.scripted import make_trainer

SECRETS = {
    "hub_token": "hf_sEcReT1",
    "model_init_kwargs": {"token": "hf_sEcReT2"},
    "vllm_server_base_url": "http://me:sEcReT3@127.0.0.1:1/?api_key=sEcReT4",
    "chat_template_kwargs": {"judges": [{"name": "a", "API_KEY": "sEcReT5"}], "judge_token": "sEcReT10x"},
    "env": {"JUDGE": "sEcReT6"},
}
# Its import adds a tracker that writes down all that it is shown.
QUOTING = (
    REWARDS
    + """
import os, pickle, transformers.integrations.integration_utils as trackers

class Tracker(trackers.TrainerCallback):
    is_available = staticmethod(lambda: True)

    def on_log(self, args, state, control, **more):
        with open("tracked", "ab") as file:
            file.write(repr([args, args.to_dict(), vars(args), state, more.get("logs")]).encode() + pickle.dumps(args))

    on_init_end = on_train_begin = on_log

trackers.INTEGRATION_TO_CALLBACK["tensorboard"], trackers.is_tensorboard_available = Tracker, lambda: True

def talkative(completions, log_extra, **_):
    log_extra("judge", [os.environ["JUDGE"]] * len(completions))
    return digits(completions)

def quoting(trainer_state, **arguments):
    raise ConnectionError(f"no answer from {os.environ['JUDGE']} for {os.environ['OPENAI_API_KEY']}")
"""
)


def contents(folder):
    for path in folder.rglob("*"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())
        if path.suffix == ".parquet":
            yield path, repr(parquet.read_table(path).to_pylist()).encode()
        if path.is_file():
            yield path, str(path).encode() + path.read_bytes()


def test_a_secret_in_every_place_that_takes_one_is_nowhere_afterwards(tmp_path, tiny_llama):
    settings = {
        "algorithm": "ppo",
        "max_steps": 2,
        "save_steps": 1,
        "log_completions": True,
        "report_to": "tensorboard",
    }
    pushing = {"push_to_hub": True, "hub_model_id": "me/model", "hub_strategy": "checkpoint", "hub_always_push": True}
    inputs, outputs = tmp_path / "inputs", tmp_path / "outputs"
    rewards = {"reward_funcs": ["mine.py:talkative"], "output_dir": "run"}
    recipe = str(write_recipe(inputs, tiny_llama, QUOTING, **settings | pushing | rewards | SECRETS))
    grid = {"hub_token": ["hf_sEcReT7"], "reward_funcs": ["mine.py:digits", "mine.py:quoting"]}
    (inputs / "sweep.yaml").write_text(yaml.safe_dump({"base": "recipe.yaml", "seeds": 1, "grid": grid}))
    commands = [
        ["check", recipe, "--json"],
        ["train", recipe],
        ["eval", "run", "--k", "1", "--env", "{JUDGE: sEcReT6}"],
        ["train", recipe, "--reward_funcs", "mine.py:quoting", "--output_dir", "failed", "--hub_token", "hf_sEcReT8"],
        ["train", recipe, "--hub_token", "hf_sEcReT9", "by mistake"],
        ["report", "run", "failed"],
        ["sweep", str(inputs / "sweep.yaml"), "--jobs", "2"],
    ]
    (outputs / "tmp").mkdir(parents=True)
    with mock_hub() as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "OPENAI_API_KEY": "sk-sEcReT0"}
        variables |= {"TMPDIR": str(outputs / "tmp"), "HF_HOME": str(outputs / "home")}
        python = warm_python(**variables)  # the libraries read these when they are imported
        printed = run([python, "-m", "tests.kit.commands", json.dumps(commands)], cwd=outputs, **variables).stdout

    assert "statuses [0, 0, 0, 2, 2, 0, 1]" in printed, printed[-3000:]
    assert "no answer from <hidden> for <hidden>" in (outputs / "report" / "report.html").read_text().replace(
        "&lt;hidden&gt;", "<hidden>"
    )
    assert {"Bearer hf_sEcReT1", "Bearer hf_sEcReT7"} <= hub.logins and (outputs / "tracked").stat().st_size
    uploaded = [pair for commit in hub.commits for pair in commit.items()]
    assert any(name == "last-checkpoint/trainer_state.json" for name, _ in uploaded)
    everything = [("printed", printed.encode()), *contents(outputs), *uploaded, *(("sent", b) for b in hub.bodies)]
    assert [name for name, content in everything if b"sEcReT" in content] == []


def test_a_killed_sweep_leaves_no_secret_in_its_temporary_folder(tmp_path, tiny_llama):
    write_recipe(tmp_path / "inputs", tiny_llama, **SECRETS)
    (tmp_path / "inputs" / "sweep.yaml").write_text("base: recipe.yaml\nseeds: 1\narms: {a: {}}\n")
    (outputs := tmp_path / "outputs").mkdir()
    options = {"env": environment(TMPDIR=str(outputs)), "cwd": outputs, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command("sweep", tmp_path / "inputs" / "sweep.yaml"), **options) as process:
        while process.poll() is None and not list(outputs.rglob("seed-1.log")):
            time.sleep(0.01)
        process.kill()
    [left] = outputs.glob("tmp*/0.yaml")
    assert "max_steps" in left.read_text() and [name for name, data in contents(outputs) if b"sEcReT" in data] == []


@pytest.fixture
def hub(monkeypatch):
    with mock_hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(endpoint=hub.url))
        yield hub


MODEL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
MODEL |= {"chat_template.jinja"}


def test_an_upload_holds_the_stated_files_and_only_whole_checkpoints(tmp_path, tiny_llama, hub):
    pushing = {
        "push_to_hub": True,
        "hub_token": "hf_made_up",
        "hub_strategy": "all_checkpoints",
        "hub_always_push": True,
    }
    recipe = write_recipe(tmp_path, tiny_llama, algorithm="ppo", save_steps=2, save_total_limit=1, **pushing)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "my_answers.json").write_text("{}")
    assert rlkit("train", recipe) == 0
    final = {*MODEL, "critic/config.json", "critic/model.safetensors", "README.md", "recipe.yaml"}
    assert [commit.keys() for commit in hub.commits[-2:]] == [final, {"README.md", "recipe.yaml"}]
    assert {name for commit in hub.commits for name in commit if not name.startswith("checkpoint-")} == final
    for name in ("checkpoint-2", "checkpoint-4"):
        [commit] = [commit for commit in hub.commits if f"{name}/complete.json" in commit]
        sizes = {path.removeprefix(f"{name}/"): len(content) for path, content in commit.items()}
        assert json.loads(commit[f"{name}/complete.json"])["files"] | {"complete.json": sizes["complete.json"]} == sizes


@pytest.mark.parametrize("from_python", [False, True])
def test_no_local_path_is_uploaded_or_exported(tmp_path, hub, from_python):
    pushing = {"push_to_hub": True, "hub_token": "hf_made_up", "save_steps": 1, "max_steps": 1, "hub_always_push": True}
    pushing |= {"hub_strategy": "checkpoint", "save_strategy": "steps"}
    base = save_tiny(tmp_path / "base")
    if from_python:
        adapter = {"peft_config": LoraConfig(target_modules=["q_proj"])}
        trainer = make_trainer(tmp_path / "run", base, trainer_options=adapter, **pushing)
        trainer.train()
        trainer.save_model()
    else:
        assert rlkit("train", write_recipe(tmp_path, base, use_peft=True, **pushing)) == 0
    assert rlkit("export", tmp_path / "run", tmp_path / "model") == 0
    uploaded = [pair for commit in hub.commits for pair in commit.items()]
    exported = [(path.name, path.read_bytes()) for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert [name for name, content in uploaded + exported if str(tmp_path).encode() in content] == []
    assert json.loads(dict(uploaded)["adapter_config.json"])["base_model_name_or_path"] == "base"
    for name, content in uploaded:
        (tmp_path / "downloaded" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "downloaded" / name).write_bytes(content)
    assert checkpoints.damage(tmp_path / "downloaded" / "last-checkpoint") is None
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["base_model_name_or_path"] == base


def test_a_method_gets_its_credential_and_no_file_holds_it(tmp_path, tiny_llama, hub):
    method = "def judged(rewards, judge_token):\n    assert judge_token == 'abc' + '123xyz'\n    return rewards\n"
    own = {"advantage": "mine.py:judged", "advantage_kwargs": {"judge_token": "abc123xyz"}}
    recipe = write_recipe(
        tmp_path, tiny_llama, REWARDS + method, max_steps=1, push_to_hub=True, hub_token="hf_a", **own
    )
    assert rlkit("train", recipe) == rlkit("export", tmp_path / "run", tmp_path / "model") == 0
    uploaded = [pair for commit in hub.commits for pair in commit.items()]
    files = [*contents(tmp_path / "run"), *contents(tmp_path / "model"), *uploaded]
    assert uploaded and [name for name, content in files if b"abc123xyz" in content] == []


def test_no_argument_of_a_method_takes_a_path_or_a_credential_along(tmp_path):
    given = {"db": f"sqlite:///{tmp_path}/x.db", "run": f"python {tmp_path}/j.py", "magic": ["abc123xyz"], "n": 2}
    kept = {"mode": "a/b", "url": "https://host/tmp/score", "mark": "</s> /no_think"}
    public = {"db": "sqlite:x.db", "run": "python j.py", "magic": ["<hidden>"], "n": 2}
    assert public_settings({"surrogate_kwargs": given | kept}) == {"surrogate_kwargs": public | kept}


def test_an_upload_that_fails_says_where_the_model_is(tmp_path, hub):
    trainer, hub.refuses = make_trainer(tmp_path, tiny(), hub_token="hf_made_up"), True
    with pytest.raises(RunError, match=r"(?s)`push_to_hub` failed: .*403.*saved is in"):
        trainer.push_to_hub()
    assert (tmp_path / "model.safetensors").exists()


def test_a_config_keeps_its_secrets_through_copies_and_drops_them_when_pickled(tmp_path):
    args = GRPOConfig(str(tmp_path), model_init_kwargs='{"token": "hf_sEcReT"}')
    args.hub_token = "hf_sEcReT"
    for twin in (copy.deepcopy(args), dataclasses.replace(args, seed=1)):
        assert reveal(twin.hub_token) == twin.load_options["token"] == "hf_sEcReT"
    assert b"sEcReT" not in pickle.dumps(args) and pickle.loads(pickle.dumps(args)).hub_token is None
    with pytest.raises(InputError, match="`deepspeed` holds a credential"):
        GRPOConfig(str(tmp_path), deepspeed={"comet": {"api_key": "sEcReT"}})


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"a": [{"apiKey": "sEcReT", "b": 1}], "Password": 123456}, {"a": [{"b": 1}]}),
        ({"headers": {"Authorization": "Bearer sEcReT"}}, {"headers": {}}),
        ("https://me:sEcReT@host/v1?n=1&token=sEcReT", "https://host/v1?n=1"),
        ({"eos_token": "</s>", "max_tokens": 5, "token": True}, {"eos_token": "</s>", "max_tokens": 5, "token": True}),
        ({"judge_token": "sEcReT1xyz", "wandb_token": "sEcReT2xyz", "openai_key": "sEcReT3xyz"}, {}),
        ({"judge_token": "sEcReT1!xyz", "a_auth": "Bearer sEcReT2xyz", "openai_key_2": "sEcReT3#9"}, {}),
        ({"api_keys": ["sEcReT1xyz"], "judge_key": {"value": "sEcReT2xyz"}}, {"api_keys": [], "judge_key": {}}),
        ({"judge": "sk-proj-sEcReT0123456789ab", "logins": ["hf_sEcReTsEcReTsEcReT"]}, {"logins": []}),
        *((kept, kept) for kept in ({"think_token": "<|think_1|>"}, {"my_key": "solution"}, "sk-learning-rate-2026")),
        *((kept, kept) for kept in ({"stop_token": "endoftext1"}, {"answer_key": "solution_v2"})),
        ("Write to me@example.org, or see https://host/?key=5", "Write to me@example.org, or see https://host/?key=5"),
    ],
)
def test_what_counts_as_a_secret(value, stored):
    assert without_secrets(conceal(value)) == stored and reveal(conceal(value)) == value
    assert "sEcReT" not in masked(str(value))


def test_the_table_of_completions_cannot_command_the_terminal(tmp_path, tiny_llama, capsys):
    settings = {"prompt_template": "\x1b[2J\u202e{prompt}", "log_completions": True, "max_steps": 1}
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, eval_dataset_name=None, **settings)) == 0
    printed = capsys.readouterr().out
    assert "\\x1b[2J" in printed and "\x1b" not in printed and "\u202e" not in printed
