"""The controller: it turns an observation and a state into a decision and a new state. No clock, I/O or torch.

Start at `control.py`, whose docstring states the whole law and names the file for each part. A policy's keys are in
`policy.py`.

A new signal starts as a field of a reading in `observation.py`. `signals/__init__.py` gives the other steps.
"""
