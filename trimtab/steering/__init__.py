"""Connects the controller to a run, live or simulated."""
