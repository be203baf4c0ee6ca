"""The endpoint's answers to requests of every kind, over real HTTP."""

import asyncio
import contextlib
import json

import httpx2
import pytest
from openai import AsyncOpenAI, BadRequestError

from tests.trimtab.episodes.agents.playing import LOOK, agent_job
from tests.trimtab.episodes.environments.rehearsing import rehearse
from trimtab.episodes.agents.endpoint import Endpoint
from trimtab.episodes.agents.episode import AgentEpisode
from trimtab.episodes.turns import Reply

HELLO = [{"role": "user", "content": "Hello."}]
CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {"box": {"type": "string"}}}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{"}}]}
REFUSED = {
    "not JSON": (CHAT, b"\xff{", "Invalid JSON"),
    "nested deeply": (CHAT, b"[" * 100_000, "Invalid JSON"),
    "no messages": (CHAT, {"messages": []}, "messages: List should have at least 1"),
    "an unknown role": (CHAT, {"messages": [{"role": "king"}]}, "messages.0.role"),
    "an image": (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
    "broken arguments": (CHAT, {"messages": [BAD_CALL]}, "are not JSON"),
    "half a character": (
        CHAT,
        json.dumps({"messages": [BAD_CALL]}).replace('"{"', r'"[\"\\ud83d\"]"').encode(),
        "JSON",
    ),
    "the old form of tools": (CHAT, {"messages": HELLO, "functions": [TOOL]}, "as tools"),
    "several replies": (CHAT, {"messages": HELLO, "n": 2}, "n must be 1"),
    "a format": (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}, "held to a format"),
    "a full context": (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, "maximum context length is 500"),
    "too large": (CHAT, b" " * 2**20, "the request has over"),
    "a stored response": ("/v1/responses", {"input": "Hi", "previous_response_id": "r"}, "aren't stored"),
    "an unknown token": (GENERATE, {"token_ids": [10**6]}, "not among the model's"),
    "a negative token": (GENERATE, {"token_ids": [-1]}, "token_ids.0"),
}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    async def of(trial, _):
        return trial.runner.players.setup

    return rehearse(agent_job(tmp_path_factory.mktemp("job"), "def run(): pass", "data.max_prompt_tokens=100"), of)


class Served:
    """An episode whose every call gets `text`, once `answers` is set."""

    def __init__(self, setup, text="Hi.</turn>"):
        self.asks, self.answers, self._replies = [], asyncio.Event(), []
        self.answers.set()
        self.episode = AgentEpisode(0, setup, self._ask)
        self.tokens = setup.template.tokenizer.encode(text)
        self.endpoint = Endpoint("127.0.0.1", "model", setup.context_tokens)

    def _ask(self, ask):
        async def answer():
            await self.answers.wait()
            self.episode.take(Reply(0, ask.segment, self.tokens, [-0.5] * len(self.tokens), False))

        self.asks.append(ask)
        self._replies.append(asyncio.create_task(answer()))

    async def post(self, path, body, key=None, timeout=10):
        async with httpx2.AsyncClient(base_url=self.endpoint.base_url.removesuffix("/v1"), trust_env=False) as http:
            content = body if isinstance(body, bytes) else json.dumps(body)
            headers = {"authorization": f"Bearer {key or self.key}"}
            return await http.post(path, content=content, headers=headers, timeout=timeout)


@contextlib.asynccontextmanager
async def serving(setup, *text):
    served = Served(setup, *text)
    with served.endpoint.key_for(served.episode) as served.key:
        async with AsyncOpenAI(base_url=served.endpoint.base_url, api_key=served.key) as served.client:
            yield served
    await served.endpoint.stop()


def check(setup, test, *text):
    async def main():
        async with serving(setup, *text) as served:
            return await test(served)

    return asyncio.run(main())


def test_a_bad_request_gets_a_400_in_openais_form_and_samples_nothing(setup):
    async def test(served):
        return {name: await served.post(path, body) for name, (path, body, _) in REFUSED.items()}, served.asks

    responses, asks = check(setup, test)
    for name, response in responses.items():
        assert (response.status_code, REFUSED[name][2] in response.json()["error"]["message"]) == (400, True), name
    assert not asks


def test_it_listens_on_loopback_and_a_key_ends_with_its_episode(setup):
    async def test(served):
        with served.endpoint.key_for(served.episode) as key:
            statuses = [(await served.post(CHAT, {"messages": HELLO}, each)).status_code for each in (key, "other")]
        with pytest.raises(BadRequestError) as refusal:
            await served.client.with_options(api_key=key).chat.completions.create(model="m", messages=HELLO)
        return statuses, refusal.value.code, served.endpoint.base_url.startswith("http://127.0.0.1:"), len(key) > 32

    assert check(setup, test) == ([200, 400], "episode_ended", True, True)


def test_a_call_waits_for_its_reply_and_a_retry_after_a_timeout_gets_that_one(setup):
    async def test(served):
        served.answers.clear()
        with pytest.raises(httpx2.ReadTimeout):
            await served.post(CHAT, {"messages": HELLO}, timeout=0.3)
        served.answers.set()
        answers = [(await served.post(CHAT, {"messages": HELLO})).json() for _ in range(2)]
        return answers[0] == answers[1], len(served.asks)

    assert check(setup, test) == (True, 1)


def test_settings_that_change_the_distribution_are_overridden_and_reported(setup):
    async def test(served):
        changed = {"temperature": 0, "top_p": 0.9, "presence_penalty": 0, "tool_choice": "required"}
        completion = await served.client.chat.completions.create(
            model="m", messages=HELLO, stop="i.", max_completion_tokens=7, **changed
        )
        return completion.choices[0].message.content, served.asks[0][3:], (await served.episode.end()).overridden

    assert check(setup, test) == ("H", (7, ("i.",)), ("temperature", "tool_choice", "top_p"))


def test_the_clients_stream_helpers_read_calls_and_usage_from_both_apis(setup):
    async def test(served):
        asked = {"messages": HELLO, "stream_options": {"include_usage": True}}
        tools = [{"type": "function", "function": TOOL}]
        async with served.client.chat.completions.stream(model="m", tools=tools, **asked) as stream:
            chat = await stream.get_final_completion()
        async with served.client.responses.stream(model="m", input="Hi", tools=[TOOL | {"type": "function"}]) as stream:
            response = await stream.get_final_response()
        calls = chat.choices[0].message.tool_calls[0].function, response.output[0]
        assert [(each.name, each.arguments) for each in calls] == [("look", '{"box": "a"}')] * 2
        assert chat.usage.completion_tokens == response.usage.output_tokens == len(served.tokens)

    check(setup, test, LOOK.format("a"))


def test_tokens_that_go_on_from_a_reply_extend_its_segment(setup):
    async def test(served):
        (choice,) = (await served.post(GENERATE, {"token_ids": [5, 6]})).json()["choices"]
        for tokens in ([5, 6, *choice["token_ids"], 7], [5, 8]):
            await served.post(GENERATE, {"token_ids": tokens})
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == [-0.5] * len(served.tokens)
        return [ask[1:3] for ask in served.asks]

    assert check(setup, test) == [(0, [5, 6]), (0, [7]), (1, [5, 8])]


def test_a_sampled_call_that_could_not_be_sent_back_comes_as_text(setup):
    async def test(served):
        response = await served.post(CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}]})
        return response.json()["choices"][0]["finish_reason"]

    assert check(setup, test, LOOK.format("\\ud83d")) == "stop"


def test_an_agent_that_summarises_after_a_full_context_has_not_run_out(setup):
    async def test(served):
        for body in (REFUSED["a full context"][1], {"messages": HELLO}):
            await served.post(CHAT, body)
        return (await served.episode.end()).out_of_tokens

    assert check(setup, test) is False
