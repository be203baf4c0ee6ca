"""Hands each episode to a server that stays up, in a container or an environment of its own, and returns its reward.

`verifiers_server.py` is such a server.
"""

import json
import os
from urllib.request import Request, urlopen


def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    episode = json.dumps({"base_url": base_url, "api_key": api_key, "model": model, "row": row}).encode()
    server = os.environ.get("AGENT_SERVER", "http://127.0.0.1:8471")
    with urlopen(Request(server, episode, {"content-type": "application/json"})) as response:
        return json.load(response)["reward"]
