"""The controller: it turns an observation and a state into a decision and a new state. No clock, I/O or torch.

Start at `decide` in `control.py`. It updates the estimates (`signals/`), chooses the knobs (`knob_choice.py`), and then
sets the learning rate (`rate.py`) and the limit on episodes (`episodes.py`). The planner (`planner.py`) scores knobs
with the performance model (`model/`), and `guards.py` may block what it proposes. A policy's keys are in `policy.py`.

A new signal starts as a field of a reading in `observation.py`. `signals/__init__.py` gives the other steps.
"""
