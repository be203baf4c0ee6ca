"""The HTTP server that agents call. A request's key says which episode it belongs to, and ends with that episode."""

import asyncio
import contextlib
import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trimtab.config.user_code.errors import EnvironmentFailed
from trimtab.episodes.agents.api_chat import ChatRequest
from trimtab.episodes.agents.api_responses import ResponsesRequest
from trimtab.episodes.agents.api_tokens import GenerateRequest
from trimtab.episodes.agents.calls import Refused
from trimtab.episodes.agents.episode import ENDED, AgentEpisode

Api = type[ChatRequest | ResponsesRequest | GenerateRequest]
APIS: dict[str, Api] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/inference/v1/generate": GenerateRequest,
}
RETRY_COUNT = "x-stainless-retry-count"
"""OpenAI's clients send this header, which is 0 in a first attempt."""
MOST_RETRIES = 16
BYTES_A_TOKEN = 64
SPARE_BYTES = 2**18
"""A body may have this many bytes, and `BYTES_A_TOKEN` for each token of the context. More can't fit in that."""
KEEP_ALIVE_S = 75
BACKLOG = 8192


@dataclass
class Attempt:
    answer: asyncio.Future[dict[str, Any]]
    retries: int = 0


@dataclass
class Caller:
    episode: AgentEpisode
    attempts: dict[bytes, list[Attempt]] = field(default_factory=dict)
    """By the hash of their requests."""

    async def once(
        self, request: Request, body: bytes, work: Callable[[], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """Give a retry the first answer. An equal request is a retry, unless its client says that it is a new one.

        The work goes on if the client hangs up, since the reply is being sampled anyway, and a retry may come for it.
        """
        named = request.headers.get("idempotency-key", "").encode()
        alike = self.attempts.setdefault(
            hashlib.sha256(b"\0".join([request.url.path.encode(), named, body])).digest(), []
        )
        if alike and (named or request.headers.get(RETRY_COUNT) != "0"):
            attempt = min(alike, key=lambda each: (each.retries, each.answer.done()))
            attempt.retries += 1
            if attempt.retries > MOST_RETRIES:
                raise self.episode.out_of_room(f"the same request was sent over {MOST_RETRIES} times")
        else:
            alike.append(attempt := Attempt(asyncio.ensure_future(work())))
        return await asyncio.shield(attempt.answer)


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process isn't the server's, and neither are its signals."""
        yield


class Endpoint:
    def __init__(self, host: str, model: str, context_tokens: int) -> None:
        """It serves on the running loop, at a port that the system chooses."""
        self.model = model
        self._most_bytes = SPARE_BYTES + BYTES_A_TOKEN * context_tokens
        self._callers: dict[str, Caller] = {}
        try:
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=BACKLOG)
        except OSError as error:
            raise EnvironmentFailed(f"can't listen on environment.host {host!r}: {error}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port, *_ = listener.getsockname()
        self.host = socket.gethostname() if ipaddress.ip_address(bound).is_unspecified else host
        self.base_url = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{port}/v1"
        routes = [Route(path, partial(self._post, api), methods=["POST"]) for path, api in APIS.items()]
        app = Starlette(
            routes=[*routes, Route("/v1/models", self._models)],
            exception_handlers={Refused: _refusal, HTTPException: _no_such_route},
        )
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        self._server = Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @contextlib.contextmanager
    def key_for(self, episode: AgentEpisode) -> Iterator[str]:
        key = f"trimtab-{secrets.token_urlsafe(24)}"
        self._callers[key] = Caller(episode)
        try:
            yield key
        finally:
            del self._callers[key]

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving

    async def _post(self, api: Api, request: Request) -> Response:
        caller = self._caller(request)
        body = await self._body(request, caller.episode)
        try:
            parsed = api.model_validate_json(body)
        except ValidationError as error:
            first = max(error.errors(), key=lambda each: len(each["loc"]))
            raise Refused(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"[:300]) from None
        answer = await caller.once(request, body, partial(parsed.answer, caller.episode))
        if parsed.stream:
            return Response("".join(parsed.events(answer)), media_type="text/event-stream")
        return JSONResponse(answer)

    async def _models(self, request: Request) -> Response:
        self._caller(request)
        return JSONResponse({"object": "list", "data": [{"id": self.model, "object": "model", "owned_by": "you"}]})

    def _caller(self, request: Request) -> Caller:
        key = request.headers.get("authorization", "").partition(" ")[2]
        if key not in self._callers:
            raise Refused("the API key is not that of an episode that is being played", ENDED)
        return self._callers[key]

    async def _body(self, request: Request, episode: AgentEpisode) -> bytes:
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._most_bytes:
                    raise episode.out_of_room(
                        f"the request has over {self._most_bytes} bytes, and {episode.context_in_words}"
                    )
        except ClientDisconnect:
            raise Refused("the request was cut off") from None
        return bytes(body)


def _error(status: int, message: str, code: str) -> Response:
    return JSONResponse(
        {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}, status
    )


async def _refusal(_: Request, error: Any) -> Response:
    return _error(400, str(error), error.code)


async def _no_such_route(_: Request, error: Any) -> Response:
    return _error(error.status_code, f"this server takes POST at {', '.join(APIS)}", "unknown_url")
