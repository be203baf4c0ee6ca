"""Moves new weights from the trainer to the samplers."""
