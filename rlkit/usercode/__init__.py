"""Loading, calling, timing out and blaming a user's function."""
