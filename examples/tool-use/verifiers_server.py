"""Plays a task of verifiers 0.4 for `with_a_server.py`. Run it in an environment of its own:

    pip install verifiers uv && python verifiers_server.py

verifiers renders the tokens itself, and sends them to `/inference/v1/generate`. Its default runtime and client are in
a cloud, so both are named here. Only its command line pushes results, and that isn't used.
"""

import os
import uuid
from pathlib import Path

import verifiers.v1 as vf
from aiohttp import web

TOKENIZER = str(Path(__file__).resolve().with_name("model"))


class BoxData(vf.TaskData):
    first: str


class NameTheBox(vf.Task[BoxData]):
    @vf.reward
    async def names_it(self, trace: vf.Trace) -> float:
        return float(f'"{self.data.first}"' in trace.last_reply)


async def play(request: web.Request) -> web.Response:
    episode = await request.json()
    row, variable = episode["row"], f"API_KEY_{uuid.uuid4().hex}"
    client = {"type": "train", "base_url": episode["base_url"], "api_key_var": variable}
    config = vf.AgentConfig(
        model=episode["model"],
        client=client | {"renderer_model_name": TOKENIZER},
        harness={"id": "null"},
        runtime={"type": "subprocess"},
    )
    os.environ[variable] = episode["api_key"]
    try:
        trace = await vf.make_agent(config).run(NameTheBox(BoxData(prompt=row["prompt"], first=row["first"])))
    finally:
        del os.environ[variable]
    if trace.errors:
        raise RuntimeError(trace.errors)
    return web.json_response({"reward": trace.reward})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/", play)
    web.run_app(app, host="127.0.0.1", port=8471)
