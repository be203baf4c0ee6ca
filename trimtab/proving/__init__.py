"""The proving ground: the simulator's clock drives the real trainer and the torch engine on a job, in one process.

`run.py` puts a run together. `cluster.py` says when things happen, and `sampling.py` and `learner.py` what happens.
"""
