"""Reads tables and datasets, and turns their rows into prompts and tokens."""
