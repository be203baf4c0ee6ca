"""The driver's side of a real run. Start reading at `training_loop.py`."""
