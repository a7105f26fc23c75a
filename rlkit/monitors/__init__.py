"""Alarms, read from the metrics that a run logs."""
