"""Gives responses their rewards, and plays episodes with the user's tools and environments."""
