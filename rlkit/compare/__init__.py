"""Sweeps, their statistics, and the report."""
