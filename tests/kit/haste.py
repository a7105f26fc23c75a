"""Imported for its effects: they save time in the thousands of tiny runs, and change no result."""

import gc
import importlib.metadata
from functools import cache
from multiprocessing import forkserver

from rlkit.store import fingerprints

gc.set_threshold(50_000)

# Each time that accelerate unwraps a model, it parses DeepSpeed's long description to learn that it is installed.
importlib.metadata.metadata = cache(importlib.metadata.metadata)

# A reward in a test module leads to all the other test modules, which nothing edits.
_find_code = fingerprints._code_files
_find_once = cache(_find_code)
fingerprints._code_files = lambda name: (_find_once if name.startswith("tests.") else _find_code)(name)

# The runs of a sweep get all this too, and the tiny models' architecture.
_preload = forkserver.set_forkserver_preload
_LLAMA = "transformers.models.llama.modeling_llama"
forkserver.set_forkserver_preload = lambda names: _preload([*names, __name__, _LLAMA])
