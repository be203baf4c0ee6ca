"""The agent of `benchmarks.endpoint`, on a bare HTTP client."""

import http.client
import json
import random
import time
from typing import Any
from urllib.parse import urlsplit

CALLS = 5
MEAN_PAUSE_S = 2


def run(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    """It returns the seconds that its middle call took, by when every episode has begun and none has ended."""
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
    seconds = []
    for _ in range(CALLS):
        time.sleep(random.uniform(0.5, 1.5) * MEAN_PAUSE_S)
        body = json.dumps({"messages": row["prompt"]}).encode()
        began = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"authorization": f"Bearer {api_key}"})
        answer = json.load(connection.getresponse())
        seconds.append(time.perf_counter() - began)
        row["prompt"] += [answer["choices"][0]["message"], {"role": "user", "content": "see b"}]
    return seconds[CALLS // 2]
