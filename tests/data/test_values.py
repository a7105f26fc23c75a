"""A row's values come back as the file holds them. `repr` tells 3 from 3.0, and one key order from another."""

import json
import pickle

import datasets
import pyarrow as pa
import pytest

from rlkit.common.errors import InputError
from rlkit.data.data_settings import DataSettings
from rlkit.data.prompts import Use, load_prompts
from tests.data.test_files import parquet

PAIRS = [
    ({"tolerance": 0.3}, {"words": ["a"]}),
    ({"expected": 3}, {"expected": 2.5}),
    (3, 2.5),
    ([1, 2], [0.1]),
    (True, 1),
    ([True], [1]),
    ("3", 3),
    ('{"a": 1}', {"a": 1}),
    (2**53 + 1, 0.5),
    (10**30, [-(10**30)]),
    ({"b": 1, "a": 2}, {"a": 1, "b": 2}),
    ({}, {"a": None}),
    ("2024-03-05", "2024-03-05T10:00:00"),
    ([5e-324, -0.0], {"x": 1.2345678901234567}),
]
ROWS = [{"prompt": f"q{side}"} | {f"c{n}": pair[side] for n, pair in enumerate(PAIRS)} for side in (0, 1)]


def test_values_survive_what_a_run_does_with_its_rows(load, write):
    held = [row | {"prompt": f"other {row['prompt']}"} for row in ROWS]
    prompts = load(ROWS, eval_dataset_name=write(held, "held.jsonl"))
    train = prompts.train
    assert repr(list(prompts.heldout)) == repr(held)
    for rows in (train, train.take(2), train.shuffle(seed=1).sort("prompt"), pickle.loads(pickle.dumps(train))):
        assert repr(list(rows)) == repr([rows[0], rows[1]]) == repr(ROWS)
    assert repr(train.select([1, 0]).select_columns("c0")[:]) == repr({"c0": [PAIRS[0][1], PAIRS[0][0]]})


def test_a_folder_of_json_files_keeps_values_and_may_lack_keys(tmp_path, write):
    write(ROWS[:1], "set/train-0.jsonl")
    write([ROWS[1] | {"hint": "h"}], "set/train-1.jsonl")
    train = load_prompts(DataSettings(dataset_name=str(tmp_path / "set"))).train
    assert repr(list(train)) == repr([ROWS[0] | {"hint": None}, ROWS[1] | {"hint": "h"}])


def test_a_template_gets_the_values(load):
    train = load(ROWS, prompt_template="{c0} {c1} {c2}").train
    assert train["prompt"] == ['{"tolerance": 0.3} {"expected": 3} 3', '{"words": ["a"]} {"expected": 2.5} 2.5']


def test_messages_keep_their_own_keys(load):
    user = {"role": "user", "content": "a"}
    chats = [[user | {"name": "Kim", "weight": 0.3}], [user]]
    assert repr(list(load([{"prompt": chat} for chat in chats]).train["prompt"])) == repr(chats)
    assert load(parquet([{"prompt": chat} for chat in chats])).train["prompt"] == chats


def test_json_and_maps_inside_parquet(load):
    texts = pa.array(['{"x": 0.3}', "3"], pa.json_())
    columns = {"prompt": ["a", "b"], "cell": texts, "inner": pa.ListArray.from_arrays([0, 2, 2], texts)}
    columns["map"] = pa.array([{"k": 1}, {}], pa.map_(pa.string(), pa.int64()))
    train = load(parquet(pa.table(columns))).train
    assert repr(train[0]) == repr({"prompt": "a", "cell": {"x": 0.3}, "inner": [{"x": 0.3}, 3], "map": {"k": 1}})


def test_tools_in_parquet_do_not_gain_each_others_parameters(load):
    tools = [[{"name": name, "parameters": {"properties": {name: {"type": "string"}}}}] for name in "ab"]
    assert load(parquet([{"prompt": "q", "tools": cell} for cell in tools])).train["tools"] == tools


def test_key_order_does_not_hide_a_held_out_problem(write):
    train, held = write([{"goal": {"a": 1, "b": 2}}]), write([{"goal": {"b": 2, "a": 1}}], "held.jsonl")
    assert load_prompts(DataSettings(dataset_name=train, eval_dataset_name=held), blank="").overlap == 1


def test_answers_for_json_match_stay_json(write):
    def golds(content):
        return load_prompts(DataSettings(dataset_name=write(content)), use=Use(json_answers=True)).train["solution"]

    answers = [{"a": 1}, {"b": [2.5]}, ["7"], [], True, [{"from": "a", "to": "b"}]]
    assert golds([{"prompt": "q", "answer": answer} for answer in answers]) == list(map(json.dumps, answers))
    assert golds('prompt;answer\nq;["2,5"]\n') == ['["2,5"]']
    with pytest.raises(InputError, match="row 1: the answer has null fields"):
        golds(parquet([{"prompt": "q", "answer": answer} for answer in answers[:2]]))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository `me/set` is the folder `set`, for the library's real builders and downloader."""

    def from_folder(function):
        def call(name, config):
            if datasets.config.HF_HUB_OFFLINE:
                raise ConnectionError("offline")
            return function(str(tmp_path / "set"), config)

        return call

    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, from_folder(getattr(datasets, name)))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("rlkit.data.hub._hub_answers", lambda name: True)
    return lambda **keys: load_prompts(DataSettings(dataset_name="me/set", **keys))


def test_a_hub_set_of_json_files_keeps_values_also_offline(hub, write, monkeypatch):
    write(ROWS, "set/train.jsonl")
    write([{"prompt": "other", "c0": 0.3}], "set/test.jsonl")
    for offline in (False, True):
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
        prompts = hub()
        assert repr(list(prompts.train)) == repr(ROWS) and prompts.heldout["c0"] == [0.3]


def test_a_hub_set_of_tables_keeps_text_unless_types_are_asked_for(hub, write):
    write("prompt,solution\na,007\n", "set/train.csv")
    assert hub().train["solution"] == ["007"]
    assert hub(dataset_infer_types=True).train["solution"] == ["7"]


def test_a_card_with_options_for_the_library_is_named(hub, write):
    write("---\nconfigs:\n- config_name: default\n  data_files: a.json\n  field: rows\n---\n", "set/README.md")
    write(json.dumps({"rows": [{"prompt": "a"}]}), "set/a.json")
    with pytest.raises(InputError, match=r"sets `field`.*`dataset_infer_types: true`"):
        hub()
    assert hub(dataset_infer_types=True).train["prompt"] == ["a"]
