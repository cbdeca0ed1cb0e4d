"""Collective operations that succeed on every rank, or raise on every rank.

Each exchange begins with a header of fixed size from every rank to every other. It says where in which method the rank
is, whether it has failed, and how long its message is. A rank that fails anywhere inside `operation` sends such a
header at once, and the others find it at their next exchange. So an operation must end with an exchange, or with
`agree`, after the last thing that can fail and before the first change.
"""

import builtins
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._checks.brevity import shortened
from .._checks.coerce import Array
from .._native.runtime.arrays import aligned_empty
from .._native.runtime.threads import fork_depth
from .._peers import Peers, T
from ..batch import Batch, builders
from ..batch.jagged import kind_codes
from .facts import checksum
from .messages import LINE_WORDS, Message, pack, packed_words, unpack, words_for
from .transports import Transport

_WORD = np.dtype(np.int64)


class Header(NamedTuple):
    point: int  # a checksum of the method's name and the place within it
    failed: int
    flags: int
    sends: int  # whether the rank has a message for any other
    words: int  # in its message for the receiver


class Received(NamedTuple):
    messages: list[Sequence[Any]]  # by the rank that sent them
    flags: int  # the bits that any rank set


class Answer(NamedTuple):
    values: Array  # float32
    number: int


class _Scratch:
    """Words that each call reuses, since fresh memory costs a page fault for every page."""

    def __init__(self) -> None:
        self._words = np.empty(0, _WORD)

    def take(self, count: int) -> Array:
        if count > len(self._words):
            self._words = aligned_empty((count + count // 8,), _WORD)
        return self._words[:count]


def _parts(words: Array, counts: Sequence[int]) -> list[Array]:
    return [words[start:stop] for start, stop in pairwise([0, *accumulate(counts)])]


def _as_text(value: object) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _described(error: Exception) -> dict[str, Any]:
    """An error as JSON for the other ranks, which raise the nearest built-in type that takes a plain message."""
    kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins" and not issubclass(k, UnicodeError))
    if isinstance(error, OSError) and error.errno:
        return {"kind": kind.__name__, "text": str(error.strerror), "errno": error.errno, "file": str(error.filename)}
    text = str(error) if kind is type(error) else f"{type(error).__name__}: {error}"
    return {"kind": "RuntimeError" if kind in (Exception, ExceptionGroup) else kind.__name__, "text": shortened(text)}


def _rebuilt(who: str, described: Mapping[str, Any]) -> Exception:
    text = f"{who}: {described['text']}"
    if "errno" in described:
        return OSError(described["errno"], text, described["file"])
    error: Exception = getattr(builtins, described["kind"])(text)
    return error


class Ranks(Peers):
    """This process's end of a group. `calls` and `sent_bytes` count what it has asked of the transport."""

    whole_tables = False

    def __init__(self, transport: Transport) -> None:
        self._transport, self.rank, self.size = transport, transport.rank, transport.size
        self.calls = self.sent_bytes = 0
        self._lock = threading.RLock()
        self._method: str | None = None
        self._all_know = False  # whether every rank knows of the error that is leaving the operation
        self._broken = False
        self._branch, self._fork_depth = 0, fork_depth()
        self._outgoing, self._answers = _Scratch(), _Scratch()

    @contextmanager
    def operation(self, method: str) -> Iterator[None]:
        """All the other methods are called inside this. When operations nest, the outermost gives the name."""
        if fork_depth() != self._fork_depth:  # before the lock, which another thread may have held at the fork
            raise RuntimeError(
                f"{method} on a DistributedBackend cannot run in a forked child, which is not one of the ranks; "
                "call only Engine.prepare there, and pass its result to the parent"
            )
        with self._lock:
            if self._method is not None and method.startswith("save"):
                raise RuntimeError(
                    f"{method} was called during {self._method}, as from a signal handler, where the other ranks "
                    "cannot join it; set a flag there, and save between steps once all ranks know of it"
                )
            if self._method is not None:
                yield
                return
            if self._broken:
                raise RuntimeError("an earlier call between the ranks failed; restart the job from a checkpoint")
            self._method, self._all_know = method, False
            try:
                yield
            except Exception as error:
                if not (self._all_know or self._broken):
                    self._headers("", [0] * self.size, 0, error)
                raise
            finally:
                self._method = None

    def _all_to_all(self, sent: Array, sent_counts: Sequence[int], received: Array, counts: Sequence[int]) -> None:
        self.calls += 1
        self.sent_bytes += 8 * (len(sent) - sent_counts[self.rank])
        self._broken = True  # and it stays so if the call does not return, since the ranks are then out of step
        self._transport.all_to_all(sent, sent_counts, received, counts)
        self._broken = False

    def _swap(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Row `r` goes to rank `r`, and row `r` of the result comes from it."""
        sent = np.array(rows, _WORD)
        received, counts = np.empty_like(sent), [sent.shape[1]] * self.size
        self._all_to_all(sent.reshape(-1), counts, received.reshape(-1), counts)
        return received.tolist()  # type: ignore[no-any-return]

    def _headers(self, place: str, counts: Sequence[int], flags: int, error: Exception | None = None) -> list[Header]:
        point = f"{self._method} ({place})"
        own = zlib.crc32(point.encode()), error is not None, flags, any(counts)
        headers = [Header(*row) for row in self._swap([(*own, count) for count in counts])]
        if any(header.failed or header.point != own[0] for header in headers):
            self._raise_together(point, error)
        return headers

    def _raise_together(self, point: str, error: Exception | None) -> NoReturn:
        """Every rank has seen that something is wrong. They tell each other what, and raise the same error."""
        message = [_as_text([point, None if error is None else _described(error)])]
        counts = [packed_words(message)] * self.size
        sent = self._packed([message] * self.size, counts)
        texts = self._deliver(sent, counts, [count for (count,) in self._swap([[count] for count in counts])])
        reports = [json.loads(text.tobytes()) for (text,) in texts]
        self._all_know = True
        failures = [described for _, described in reports]
        for rank, described in enumerate(failures):
            if described is not None:
                alike = self.size > 1 and failures.count(described) == self.size
                raise _rebuilt("every rank" if alike else f"rank {rank}", described) from error
        other = next(rank for rank, (its, _) in enumerate(reports) if its != reports[0][0])
        raise RuntimeError(
            shortened(
                f"every rank must make the same calls in the same order, but rank 0 is in {reports[0][0]} "
                f"and rank {other} is in {reports[other][0]}"
            )
        )

    def _packed(self, messages: Sequence[Message], counts: Sequence[int]) -> Array:
        sent = self._outgoing.take(sum(counts))
        for message, words in zip(messages, _parts(sent, counts), strict=True):
            if len(words):
                pack(message, words)
        return sent

    def _deliver(self, sent: Array, sent_counts: Sequence[int], counts: Sequence[int]) -> list[Sequence[Any]]:
        self._broken = True  # the others are already waiting, so a lack of memory here cannot be reported to them
        received = aligned_empty((sum(counts),), _WORD)
        self._all_to_all(sent, sent_counts, received, counts)
        return [unpack(words) for words in _parts(received, counts)]

    def exchange(self, place: str, messages: Sequence[Message], flags: int = 0) -> Received:
        """Send message `r` to rank `r`, in at most two calls. A rank's message to itself comes back as it is."""
        counts = [0 if rank == self.rank else packed_words(message) for rank, message in enumerate(messages)]
        sent = self._packed(messages, counts)
        headers = self._headers(place, counts, flags)
        received: list[Sequence[Any]] = [()] * self.size
        if any(header.sends for header in headers):
            received = self._deliver(sent, counts, [header.words for header in headers])
        received[self.rank] = messages[self.rank]
        for header in headers:
            flags |= header.flags
        return Received(received, flags)

    def answer(self, fill: Callable[[int, Array], int], owed: Sequence[int], expected: Sequence[int]) -> list[Answer]:
        """Reply to the exchange just before, in one call, since both sides know how many float32 each reply has.

        `fill(rank, values)` writes the reply to a rank, and returns a number to send with it. The result is good until
        the next call.
        """
        self._broken = True  # as in `_deliver`
        sent_counts, counts = (
            [0 if rank == self.rank else LINE_WORDS + words_for(4 * size) for rank, size in enumerate(sizes)]
            for sizes in (owed, expected)
        )
        sent = self._outgoing.take(sum(sent_counts))
        memory = self._answers.take(sum(counts) + LINE_WORDS + words_for(4 * owed[self.rank]))
        outgoing, incoming = _parts(sent, sent_counts), _parts(memory, counts)
        outgoing[self.rank] = incoming[self.rank] = memory[sum(counts) :]
        failure = None
        try:
            for rank, words in enumerate(outgoing):
                words[:2] = False, fill(rank, words[LINE_WORDS:].view(np.float32))
        except Exception as error:
            failure = error
            for words in outgoing:
                words[0] = True
        self._all_to_all(sent, sent_counts, memory[: sum(counts)], counts)
        if any(words[0] for words in incoming):
            self._raise_together("", failure)
        return [Answer(words[LINE_WORDS:].view(np.float32), int(words[1])) for words in incoming]

    def as_operation(self, method: str, function: Callable[..., T]) -> Callable[..., T]:
        return self.operation(method)(function)

    def agree(self, place: str) -> None:
        self.exchange(place, [()] * self.size)

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def draw_branches(self) -> None:
        """Agree on a random number, from which every rank then counts its branches' names."""
        self._branch = self.gather_json("naming the version", int.from_bytes(os.urandom(8)))[0]

    def new_branch(self) -> str:
        self._branch += 1
        return f"{self._branch % 2**64:016x}"

    def gather(self, place: str, arrays: Message) -> list[Sequence[Any]]:
        """Every rank's arrays, in rank order."""
        return self.exchange(place, [arrays] * self.size).messages

    def gather_json(self, place: str, value: object) -> list[Any]:
        return [json.loads(text.tobytes()) for (text,) in self.gather(place, [_as_text(value)])]

    def gather_batches(self, place: str, batches: Sequence[Batch]) -> list[list[Batch]]:
        """Their keys name the rank that sent them, for error messages."""
        arrays: list[Array | None] = []
        for batch in batches:
            kinds = kind_codes(batch)
            arrays += [
                batch.ids,
                batch.offsets,
                batch.weights,
                None if kinds is None else np.frombuffer(kinds, np.uint8),
            ]
        results: list[list[Batch]] = [[] for _ in batches]
        for rank, its in enumerate(self.gather(place, arrays)):
            for index, batch in enumerate(batches):
                *bags, kinds = its[4 * index : 4 * index + 4]
                received = Batch([f"{key} on rank {rank}" for key in batch.keys], *bags)
                results[index].append(builders.with_kinds(received, None if kinds is None else bytes(kinds)))
        return results

    def require_same(self, place: str, facts: Mapping[str, str | Array]) -> None:
        facts = {
            subject: fact if isinstance(fact, str) else f"an array with the checksum {checksum(fact)}"
            for subject, fact in facts.items()
        }
        first, *others = self.gather_json(place, facts)
        for rank, other in enumerate(others, 1):
            for subject in {**first, **other}:
                if first.get(subject) != other.get(subject):
                    here, there = (shortened(its.get(subject, "missing"), 300) for its in (first, other))
                    self._all_know = True
                    raise ValueError(
                        f"the ranks differ in {shortened(subject, 200)}: on rank 0 it is {here}, "
                        f"and on rank {rank} it is {there}"
                    )
