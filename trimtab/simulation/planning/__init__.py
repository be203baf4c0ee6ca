"""Implements `trimtab plan`, which predicts the best fixed settings without simulating them."""
