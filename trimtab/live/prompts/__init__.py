"""Chooses which prompt a live run samples next."""
