"""A YAML file and flags in, checked settings out."""
