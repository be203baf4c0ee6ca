"""Plays episodes with the user's tools and environments. docs/agents.md describes what users write."""
