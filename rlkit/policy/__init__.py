"""Sample from a model, and score tokens under a model."""
