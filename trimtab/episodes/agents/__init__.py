"""Lets an agent that owns its loop play episodes, by calling an OpenAI-compatible endpoint.

`service` runs the agent in a host, and `players` starts it there for each episode. Its requests reach `endpoint`, and
one of the `api_...` modules reads each. `episode` turns them into the segments that are trained on.
"""
