"""The ASGI application: who may ask, how much, and for what."""

import asyncio
import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from .._checks.names import listing
from . import metrics, openapi
from .answers import UNSOUND
from .following import Follower
from .messages import ARROW, FeatureFacts, Health, ModelFacts, Refusal, Reply
from .options import KEY_VARIABLE, MOST_BODY_BYTES, MOST_HELD_BYTES, SMALL_BYTES, STALL_SECONDS
from .waiting import OVERLOADED, Queue

_LOCAL_HOST = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:.]+\])?(:[0-9]+)?", re.IGNORECASE)
_MORE_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
PIECE_BYTES = 64 << 10


def checked_key(key: str | None) -> bytes | None:
    """An empty one is most likely a secret that failed to arrive, and must not open the server."""
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ValueError(f"{KEY_VARIABLE} must be ASCII without spaces, and not empty")
    return None if key is None else key.encode()


class _Share:
    """One request's part of the memory that large bodies and replies may take together."""

    def __init__(self, held: dict[object, int]) -> None:
        self._held = held

    def take(self, size: int) -> bool:
        self.release()
        if size > SMALL_BYTES:
            if sum(self._held.values()) + size > MOST_HELD_BYTES:
                return False
            self._held[self] = size
        return True

    def release(self) -> None:
        self._held.pop(self, None)


async def _body(headers: dict[bytes, bytes], receive: Any, share: _Share) -> bytes | None:
    """None if there is no room for it now."""
    body, length, has_more = bytearray(), headers.get(b"content-length", b""), True
    stated = int(length[:20]) if length.isdigit() else 0
    try:
        async with asyncio.timeout(STALL_SECONDS):
            while has_more and max(stated, len(body)) <= MOST_BODY_BYTES:
                if (message := await receive())["type"] != "http.request":
                    raise Refusal(400, "the body was cut short")
                body += message.get("body", b"")
                if not share.take(len(body)):
                    return None
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {STALL_SECONDS} seconds") from None
    if max(stated, len(body)) > MOST_BODY_BYTES:
        raise Refusal(413, f"a body may have {MOST_BODY_BYTES:,} bytes")
    return bytes(body)


async def _send(send: Any, reply: Reply) -> None:
    headers = [(b"content-type", reply.content_type.encode()), (b"content-length", b"%d" % len(reply.body))]
    headers += _MORE_HEADERS.get(reply.status, ())
    if reply.status not in (200, 422):  # the body may be unread, and then the connection cannot serve another request
        headers.append((b"connection", b"close"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    if len(reply.body) <= PIECE_BYTES:
        await send({"type": "http.response.body", "body": reply.body})
        return
    # In pieces, so that a client which does not read them keeps its share of the memory, and then loses the rest.
    with suppress(TimeoutError):
        for start in range(0, len(reply.body), PIECE_BYTES):
            piece, has_more = reply.body[start : start + PIECE_BYTES], start + PIECE_BYTES < len(reply.body)
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": piece, "more_body": has_more})


class App:
    """With `local_only`, a request must name this machine, so that no web page can reach it through its own name."""

    def __init__(self, follower: Follower, key: str | None, local_only: bool = False) -> None:
        self._follower, self._key, self._local_only = follower, checked_key(key), local_only
        self._queue, self._held = Queue(lambda *request: follower.served.answer(*request)), dict[object, int]()
        self._gets: dict[str, Callable[[App], Reply]] = {
            "/health/live": App._health,
            "/health/ready": App._readiness,
            "/model": App._model,
            "/metrics": App._metrics,
            "/openapi.json": App._openapi,
        }
        follower.start()

    def _health(self) -> Reply:
        return Reply.of(Health(self._follower.served.engine.version))

    def _readiness(self) -> Reply:
        """There is no application until its model has caught up."""
        return self._health() if self._follower.served.is_sound() else UNSOUND

    def _model(self) -> Reply:
        engine, spans = (served := self._follower.served).engine, served.engine.columns
        features = {
            its.name: FeatureFacts(
                list(its.keys), spans[its.name].stop - spans[its.name].start, its.table.rows, its.table.format
            )
            for its in engine.features
        }
        filters = {name: len(its.ids) for name, its in served.filters.items()}
        return Reply.of(ModelFacts(engine.version, list(served.routes), features, filters, self._follower.refused()))

    def _metrics(self) -> Reply:
        self._follower.publish()
        return Reply(200, self._follower.metrics.text(), metrics.CONTENT_TYPE)

    def _openapi(self) -> Reply:
        return Reply.of(openapi.document(self._follower.served.routes, self._key is not None))

    def _require_access(self, headers: dict[bytes, bytes]) -> None:
        if self._key is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(token.strip(), self._key) and scheme.lower() == b"bearer"):
                raise Refusal(401, "this needs the header Authorization: Bearer KEY, with the server's key")
        elif self._local_only and not _LOCAL_HOST.fullmatch(headers.get(b"host", b"")):
            raise Refusal(403, f"without {KEY_VARIABLE} or --no-auth, the server answers only as localhost")

    async def _reply(self, method: str, path: str, headers: dict[bytes, bytes], receive: Any, share: _Share) -> Reply:
        if not path.startswith("/health/"):
            self._require_access(headers)
        routes = self._follower.served.routes
        if method == "POST" and path in routes:
            is_arrow = headers.get(b"content-type", b"").lower().startswith(ARROW.encode())
            if is_arrow and path != "/lookup":
                raise Refusal(415, "only /lookup takes an Arrow stream")
            body = await _body(headers, receive, share)
            return OVERLOADED if body is None else await self._queue.submit(path, body, is_arrow)
        if method in ("GET", "HEAD") and path in self._gets:
            return self._gets[path](self)
        if path in routes or path in self._gets:
            raise Refusal(405, f"{path} takes {'POST' if path in routes else 'GET'}")
        raise Refusal(404, f"there is no such path; this model answers POST at {listing(routes)}")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        self._follower.start()
        start, share = perf_counter(), _Share(self._held)
        mounted_at = scope.get("root_path", "").rstrip("/")
        path = "/" + scope["path"].removeprefix(f"{mounted_at}/").removeprefix("/")
        try:
            try:
                reply = await self._reply(scope["method"], path, dict(scope["headers"]), receive, share)
            except Refusal as refusal:
                reply = refusal.reply
            reply = reply if share.take(len(reply.body)) else OVERLOADED
            route = path if path in self._gets or path in self._follower.served.routes else "other"
            self._follower.metrics.count_request(route, reply.status, perf_counter() - start)
            await _send(send, reply)
        finally:
            share.release()
