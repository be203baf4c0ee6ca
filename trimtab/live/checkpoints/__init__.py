"""Writes a run's state to disk, and finds it again for a recovery or a resume."""
