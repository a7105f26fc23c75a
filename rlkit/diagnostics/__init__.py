"""The doctor, which tries a recipe before a long run, and the planner, which estimates what it needs."""
