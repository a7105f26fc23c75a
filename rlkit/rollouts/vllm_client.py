"""HTTP calls to a vLLM server: many at a time, sent again when they are lost, and given up when it stays away."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ssl import SSLContext
from typing import Any, NamedTuple

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal

from rlkit.common.errors import InputError, SamplerFailure

IN_FLIGHT = 256  # requests from one process. Each takes a socket, and many systems allow a process 1,024 files.
ATTEMPTS = 6
PAUSE = 0.1  # seconds before the second attempt. It doubles for each further one.
BUSY = (429, 502, 503, 504)


class Call(NamedTuple):
    path: str
    body: dict[str, Any] | None = None  # None for a GET


@dataclass
class Client:
    url: str  # with any login
    patience: float  # seconds that the server may stay away
    advice: str = ""
    may_restart: bool = True  # not if it has weights that it would lose

    def __post_init__(self) -> None:
        with suppress(httpx2.InvalidURL):
            if self._base.scheme in ("http", "https") and self._base.host:
                return
        raise InputError("`vllm_server_base_url`, or the host and port, are no address like http://127.0.0.1:8000.")

    def __str__(self) -> str:
        return f"The vLLM server at {self._base}"

    @property
    def address(self) -> tuple[str, int]:
        """For the server to listen on. TRL's default host would let in anyone, who could then change the server."""
        return "127.0.0.1" if self._base.host == "0.0.0.0" else self._base.host, self._base.port or 8000

    def call(self, path: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        return self.call_all([Call(path, body)])[0]

    def call_all(self, calls: Sequence[Call]) -> list[httpx2.Response]:
        """An answer to each call, which may be a refusal. A call must do no harm if it arrives twice."""
        # In a thread, since a notebook's own event loop is running already. Ctrl-C cancels the calls.
        with start_blocking_portal() as portal:
            return portal.call(self._call_all, calls)

    def try_once(self, path: str, body: dict[str, Any] | None = None) -> bool:
        """Whether the server answered at all. It takes a few seconds at most, and raises nothing."""
        with suppress(httpx2.TransportError), httpx2.Client(**self._options, timeout=3) as http:
            return bool(http.request("POST" if body else "GET", path, json=body).status_code)
        return False

    def refusal(self, response: httpx2.Response, what: str) -> SamplerFailure:
        cause = response.text
        with suppress(ValueError, LookupError, TypeError):
            cause = response.json()["error"]["message"]
        fix = "Set VLLM_API_KEY to the server's `--api-key`." if response.status_code == 401 else self.advice
        return SamplerFailure(f"{self} refused {what} ({response.status_code}: {' '.join(cause.split())[:400]}). {fix}")

    @cached_property
    def _base(self) -> httpx2.URL:
        url = httpx2.URL(self.url)
        return url.copy_with(userinfo=b"", query=None, path=url.path.rstrip("/").removesuffix("/v1"))

    @cached_property
    def _certificates(self) -> SSLContext:
        return httpx2.create_ssl_context()

    @property
    def _options(self) -> dict[str, Any]:
        url, key = httpx2.URL(self.url), os.environ.get("VLLM_API_KEY", "").strip()
        return {
            "base_url": self._base,
            "auth": (url.username, url.password) if url.userinfo else None,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "verify": self._certificates,
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        }

    async def _call_all(self, calls: Sequence[Call]) -> list[httpx2.Response]:
        answers, failures, waiting = dict[int, httpx2.Response](), list[SamplerFailure](), enumerate(calls)

        async def work() -> None:
            for index, call in waiting:
                answers[index] = await self._answer(http, call)

        async def watch() -> None:
            """A completion may take any time, so only this can tell that a server hangs."""
            while True:
                await anyio.sleep(min(max(self.patience, 1), 10))
                await self._until_back(http)

        async def ending_all_on_failure(task: Callable[[], Awaitable[None]]) -> None:
            try:
                await task()
            except SamplerFailure as failure:
                failures.append(failure)
                everything.cancel_scope.cancel()

        options: dict[str, Any] = self._options | {"timeout": httpx2.Timeout(None, connect=30)}
        async with httpx2.AsyncClient(**options) as http, anyio.create_task_group() as everything:
            everything.start_soon(ending_all_on_failure, watch)
            async with anyio.create_task_group() as workers:
                for _ in calls[:IN_FLIGHT]:
                    workers.start_soon(ending_all_on_failure, work)
            everything.cancel_scope.cancel()
        if failures:
            raise failures[0]
        return [answers[index] for index in range(len(calls))]

    async def _answer(self, http: httpx2.AsyncClient, call: Call) -> httpx2.Response:
        for attempt in range(ATTEMPTS):
            try:
                response = await http.request("POST" if call.body else "GET", call.path, json=call.body)
                # vLLM answers 500 both to an adapter that it cannot load, and when its engine has died.
                if response.status_code not in BUSY and (response.status_code < 500 or not await _trouble(http)):
                    return response
                cause = f"status {response.status_code}"
            except httpx2.TransportError as error:
                cause = type(error).__name__
            await self._until_back(http)
            await anyio.sleep(PAUSE * 2**attempt)
        raise SamplerFailure(f"{self} is up, but lost one request {ATTEMPTS} times ({cause}). See its log.")

    async def _until_back(self, http: httpx2.AsyncClient) -> None:
        cause: str | None = "no answer"
        with anyio.move_on_after(max(self.patience, 1)):
            while cause := await _trouble(http):
                if not self.may_restart:
                    raise SamplerFailure(f"{self} went down ({cause}), and has lost the run's weights. {self.advice}")
                await anyio.sleep(min(1, self.patience / 10) + PAUSE)
            return
        limit = f"`vllm_server_timeout`, {self.patience:g} seconds"
        raise SamplerFailure(f"{self} has been away for longer than {limit} ({cause}). {self.advice}")


async def _trouble(http: httpx2.AsyncClient) -> str | None:
    """Why the server is not well, or None if it is."""
    try:
        status = (await http.get("/health")).status_code
    except httpx2.TransportError as error:
        return type(error).__name__
    return f"status {status}" if status >= 500 else None
