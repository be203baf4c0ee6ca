"""Turns observations into estimates. Each signal forgets old data, and knows its age and its number of readings.

To add a signal:

1. Add its reading to `controller/observation.py`, with a default of None, and fill it in where it is measured.
2. Estimate it in the module for its subject, or in a new one. An estimator is a frozen dataclass whose `observe`
   returns an updated copy, and most need only an `Average`. Give each field a default, so that stored states open.
3. Register it in `estimates.py`: a new estimator as a field of `Signals` and in `Signals.observe`, and its average in
   `Signals.describe`, which shows it in decisions' records and to a user's logic. The planner gets it through
   `Signals.estimates`.
"""
