"""Data files, Hub data sets and built-in tasks, turned into prompts."""
