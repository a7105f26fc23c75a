import gc
import inspect
import os

# The workers already fill the cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import matplotlib
import pytest
from hypothesis import settings

import tests.kit.haste  # noqa: F401
from rlkit.common.fast_imports import importing_libraries

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

QUICK_FOLDERS = {"objective", "policy", "config"}
FLOAT64_CHECKS = {"oracle", "assert_exact", "assert_trains_against"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_libraries():
        return (yield)


def pytest_collection_modifyitems(items):
    """`make test-quick` has the formulas, the model passes, the configs, and the float64 checks of one process."""
    for item in items:
        folder, names = item.path.parent.name, inspect.unwrap(item.function).__code__.co_names
        if folder in QUICK_FOLDERS or (folder != "distributed" and FLOAT64_CHECKS.intersection(names)):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Each `train` collects garbage, which takes half a second if it has to look through the libraries' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _bare_axes(request):
    """Every sweep draws its figures, and their ticks take a second. Only the report's own tests need those."""
    ticks = ["xtick.bottom", "xtick.labelbottom", "ytick.left", "ytick.labelleft"]
    with matplotlib.rc_context(dict.fromkeys(ticks, request.path.name.startswith("test_report"))):
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with its tokenizer."""
    from tests.kit.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny") / "llama")
