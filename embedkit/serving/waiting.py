"""The requests that wait for their answers. Slow ones go to a thread, so that the loop stays free to refuse."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from .messages import Refusal, Reply
from .options import LONGEST_WAIT_SECONDS, MOST_WAITING, SMALL_BYTES

MOST_AT_ONCE, QUICK_SECONDS = 64, 0.02
OVERLOADED = Refusal(503, "the server is overloaded; try again soon").reply


class Job(NamedTuple):
    path: str
    body: bytes
    is_arrow: bool
    since: float
    reply: "asyncio.Future[Reply]"

    def is_quick(self) -> bool:
        return self.path == "/recommend" and len(self.body) <= SMALL_BYTES


class Queue:
    def __init__(self, answer: Callable[[str, Sequence[bytes], bool], list[Reply]]) -> None:
        self._answer, self._jobs = answer, list[Job]()
        self._last_seconds = math.inf  # that the latest quick jobs took
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, path: str, body: bytes, is_arrow: bool) -> Reply:
        if len(self._jobs) >= MOST_WAITING:
            return OVERLOADED
        loop = asyncio.get_running_loop()
        self._jobs.append(job := Job(path, body, is_arrow, monotonic(), loop.create_future()))
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await job.reply

    def _next(self) -> list[Job]:
        """The oldest job, and if it is a quick one, those like it that follow."""
        count, most = 1, min(len(self._jobs), MOST_AT_ONCE)
        while count < most and self._jobs[0].is_quick() and self._jobs[count].is_quick():
            count += 1
        jobs, self._jobs = self._jobs[:count], self._jobs[count:]
        return jobs

    async def _replies(self, jobs: list[Job]) -> list[Reply]:
        """Changing threads costs as much as a small search, so those are answered in the loop while they stay quick."""
        answer = partial(self._answer, jobs[0].path, [its.body for its in jobs], jobs[0].is_arrow)
        if not jobs[0].is_quick():
            return await asyncio.to_thread(answer)
        start = monotonic()
        replies = answer() if self._last_seconds < QUICK_SECONDS else await asyncio.to_thread(answer)
        self._last_seconds = monotonic() - start
        return replies

    async def _work(self) -> None:
        while self._jobs:
            if monotonic() - self._jobs[0].since > LONGEST_WAIT_SECONDS:
                jobs, replies = [self._jobs.pop(0)], [OVERLOADED]
            else:
                jobs = self._next()
                replies = await self._replies(jobs)
            for job, reply in zip(jobs, replies, strict=True):
                if not job.reply.done():  # it was cancelled if its client has gone
                    job.reply.set_result(reply)
            await asyncio.sleep(0)
