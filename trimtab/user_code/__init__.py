"""Loads the files that a job names, and runs rewards and environments in processes of their own."""
