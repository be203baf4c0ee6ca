"""The watchdog's numbers. They have no units of reward or time, so they are not tuned for a job."""

RECENT_STEPS = 3
"""A signal's present level is its mean over about so many readings."""
WINDOW_STEPS = 30
"""Noise and trends are measured over about so many."""

LIKELY_ERRORS = 3.0
"""A difference of so many standard errors is real. No one reading counts for more, as it may be an outlier."""
SURE_ERRORS = 6.0
"""A run makes thousands of comparisons, so an alarm needs this much evidence."""
SURE_CHANCE = 1e-6
"""The same for a count of groups: what has a smaller chance than this is not luck."""

DIP = 0.25
"""A score has dipped when it has lost this share of its gain, and a share of groups when it has lost this of itself."""
NOTABLE_SPREAD = 0.125
"""A change in the reward is of no note below this share of the reward's standard deviation between prompts."""

ENTROPY_FACTOR = 3.0
"""The entropy has exploded at this multiple."""
FAR = 10.0
"""An order of magnitude. Any other signal has run away at this multiple, and is all but gone at its inverse."""

LEAST_ENTROPY = 0.1
LEAST_GAP = 1e-3
"""In nats a token. Lower levels count as these, since a multiple of next to nothing is harmless."""
