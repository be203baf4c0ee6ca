"""The watchdog: whether a run is in trouble, which of its steps was the last good one, and whether it still learns.

It rests on three ideas. None depends on the reward's scale or sign, and any signal may be missing at any step.

1. **A score must hold its best** (`score.py`). Evidence builds up while a score stays below the best that it has surely
   reached. The loss of a quarter of the gain is a *warning*, whether the training reward, the held-out reward or the
   measured gain shows it. The loss of half, on more evidence, is a *collapse* if the training reward shows it.
   A rising entropy halves the evidence that a warning needs. If prompts may be harder, a fall needs a second sign.
   While the lag grows, batches come sorted by length, so they show no rise and no fall.
2. **Only learning excuses a runaway** (`vitals.py`). The entropy, the gradient's norm and the gap at lag 0 are compared
   with their levels when the reward last rose. One that has run away since is a warning.
3. **Equal rewards give no gradient** (`extremes.py`). A model that has come to earn little but the lowest reward
   has collapsed, and so has one that spent its entropy and gained nothing. Nearly always the highest means *solved*.

A run has *stalled* when the last third of it has surely gained nothing of note, by any measure. Neither a stall nor a
solved task is an alarm. A step is *good* if its weights earned about the best reward, with no alarm on.

`health.py` gives the verdict, and `thresholds.py` has every number.
"""
