"""The agent of `with_openai.py`, in a process of its own, which gets the row on stdin and prints the reward.

`COMMAND` could as well name another environment's Python, or start a container. The key goes in the process's
environment, because other users of a machine can read a command line.
"""

import asyncio
import json
import os
import subprocess
import sys

COMMAND = [sys.executable, __file__]


def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key, "MODEL": model}
    return float(subprocess.check_output(COMMAND, input=json.dumps(row), env=environment, text=True))


if __name__ == "__main__":
    import with_openai

    given = (os.environ[name] for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "MODEL"))
    print(asyncio.run(with_openai.run(*given, json.load(sys.stdin))))
