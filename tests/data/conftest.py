import json

import datasets
import huggingface_hub.constants
import pytest

from rlkit.common.errors import InputError
from rlkit.data.data_settings import DataSettings
from rlkit.data.prompts import load_prompts


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test here reaches the Hub or writes to the user's cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or a list of rows as JSON Lines, and return the path."""

    def write(content, name=None):
        if isinstance(content, list):
            content, name = "".join(json.dumps(row) + "\n" for row in content), name or "data.jsonl"
        path = tmp_path / (name or "data.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def load(write):
    def load(content, name=None, too_long=None, **keys):
        return load_prompts(DataSettings(dataset_name=write(content, name), **keys), too_long)

    return load


@pytest.fixture
def refusal(load):
    """The one-line message with which the content is refused."""

    def refusal(content, name=None, **keys):
        with pytest.raises(InputError) as error:
            load(content, name, **keys)
        assert "\n" not in str(error.value)
        return str(error.value)

    return refusal
