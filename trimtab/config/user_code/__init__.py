"""Loads the Python code that a job or a policy names as `FILE.py:NAME`."""
