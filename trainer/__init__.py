"""Trains the model: the loss, packing, gradient noise, and an FSDP2 group that can change size."""
