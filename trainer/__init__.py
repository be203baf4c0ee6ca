"""Trains the model: the loss, packing, gradient noise, and an FSDP2 group that can change size.

Start at `TrainerRank.step` in `rank.py`. It has `step.py` compute the gradient, from the passes that `packing.py`
plans, the log-probabilities of `logprobs.py` and the loss of `loss.py`.

- **A new loss** is a function of `LossInputs` in `loss.py`. List it in `BUILT_IN` there, and name it in `LOSSES` in
  `trimtab/config/algorithm.py`. Its settings are fields of `LossConfig` in `config.py`, which
  `trimtab/config/trainer_settings.py` fills from the job.
- **A new advantage** is a function in `advantages.py`, listed in `ADVANTAGES`.

A job can also name either as `FILE.py:FUNCTION`, with no change here.
"""
