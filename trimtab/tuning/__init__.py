"""Tunes a policy's numbers with Optuna, on scenarios, past runs and real runs."""
