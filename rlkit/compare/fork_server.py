"""The imports that a sweep's fork server does once, so that the runs forked from it start at once."""

from contextlib import suppress
from importlib import import_module

from rlkit.common.fast_imports import importing_libraries

# The libraries read how much to print when they are imported.
with import_module("rlkit.cli.tidy_output").tidy_output(), importing_libraries():
    for name in ("rlkit.cli.main", "rlkit.cli.train_command", "rlkit.compare.launcher"):
        import_module(name)
    # transformers builds this table of all architectures when it loads its first model. It is no public name.
    with suppress(ImportError, AttributeError):
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")
    with suppress(ImportError):
        import_module("deepspeed")  # which accelerate imports wherever it is installed
