"""Scores responses. Reward functions run in hosts, so that one that hangs can be killed."""
