"""Decides what runs where and when, with no clock of its own. Live and simulated runs share all of it."""
