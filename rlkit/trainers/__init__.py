"""The TRL subclasses and their configs. Glue: every formula is in `rlkit.objective`."""
