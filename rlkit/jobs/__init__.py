"""Train, evaluate and export. The Python API is these functions."""
