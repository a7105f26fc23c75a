"""What `rlkit.train` and `rlkit.load` give for a run. Reading it needs no torch."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlkit.store.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd
    import torch


class RunResult(os.PathLike):
    """A run as it was when this object was made. It can stand for its folder wherever a path is wanted."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self.path = Path(os.path.abspath(folder))
        stored = RunFolder(self.path)
        record = stored.record()
        self.status: str = record.facts.get("status", "not started")
        self.settings: dict[str, Any] = record.settings
        self.scores: dict[str, Any] = stored.evaluation()
        self._logged = stored.log("metrics")

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """One row for each logged step."""
        import pandas as pd

        return pd.DataFrame(self._logged) if self._logged else pd.DataFrame(columns=["step"])

    def export(
        self, folder: str | os.PathLike, dtype: "str | torch.dtype" = "float32", overwrite: bool = False
    ) -> Path:
        """Write the model as one whole model, for plain transformers, and return its folder."""
        from rlkit.jobs.export import export

        return export(self.path, folder, dtype, overwrite)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<rlkit run in {self.path}, {self.status}>"
