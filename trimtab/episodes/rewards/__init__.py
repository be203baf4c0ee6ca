"""Scores responses. Reward functions run in separate processes, so that one that hangs can be killed."""
