"""What is on the disk: run folders, checkpoints, their formats and migrations."""
