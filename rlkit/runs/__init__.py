"""A recipe, its run folder, and training and evaluating it."""
