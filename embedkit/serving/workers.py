"""Runs the application in granian's worker processes."""

import errno
import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread

from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.log import LogLevels

from .._system.text import printable
from .answers import log
from .app import App, checked_key
from .following import RETRY_SECONDS, Follower
from .metrics import FOLDER_VARIABLE
from .options import KEY_VARIABLE, MOST_CONNECTIONS, SHUTDOWN_SECONDS, STALL_SECONDS, Options

MOST_HEADER_BYTES = 64 << 10


def _free_address(host: str, port: int, may_be_open: bool) -> tuple[str, int]:
    """Granian would share a port with another server like it, and each would get some of the requests."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (may_be_open or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(f"other machines could reach {host}; set {KEY_VARIABLE}, or pass --no-auth")
        with socket.create_server(address, family=family) as trial:
            return trial.getsockname()[0], trial.getsockname()[1]
    except OSError as error:
        cause = "the port is taken; pass another --port" if error.errno == errno.EADDRINUSE else error.strerror
        raise ValueError(f"cannot listen on {host}:{port}: {cause}") from None


def _end_with_the_parent() -> None:
    """A parent that was killed cannot stop its workers, which would keep the port."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SHUTDOWN_SECONDS)
        os._exit(1)


def _limit_unread_replies() -> None:
    """Granian would wait for ever for a client to read. Linux has a limit, which connections take from the listener."""
    while sys.platform == "linux":
        for path in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if path.is_socket():
                    with socket.socket(fileno=os.dup(int(path.name))) as its:
                        if its.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                            return its.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
        time.sleep(0.001)  # granian has yet to open it


def _start_worker(options: Options, no_auth: bool) -> App:
    """A worker listens only once this returns. Until then, the others get all the requests."""
    logging.basicConfig(format="%(asctime)s worker %(process)d: %(message)s", level=logging.INFO)
    Thread(target=_end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every worker, and each would print a traceback
    while True:
        try:
            follower = Follower(options)
        except (OSError, ValueError) as error:
            log.warning("Cannot start, and will try again: %s", printable(str(error)))
            time.sleep(RETRY_SECONDS)
        else:
            log.info("Ready at version %s", follower.served.engine.version)
            Thread(target=_limit_unread_replies, daemon=True).start()
            return App(follower, os.environ.get(KEY_VARIABLE), local_only=not no_auth)


def run(options: Options, host: str, port: int, workers: int, no_auth: bool, announce: Callable[[str], object]) -> None:
    """Serve until SIGTERM or Ctrl-C. Whatever would stop every worker from starting raises here, before any does."""
    has_key = checked_key(os.environ.get(KEY_VARIABLE)) is not None
    if has_key and no_auth:
        raise ValueError(f"{KEY_VARIABLE} is set, so leave out --no-auth or unset it")
    host, port = _free_address(host, port, has_key or no_auth)
    routes = ", ".join(Follower(options).served.routes)
    gc.collect()  # or this process would keep that trial's copy of the model
    multiprocessing.set_start_method("spawn", force=True)  # the metrics' library reads its variable when it is imported
    with tempfile.TemporaryDirectory(prefix="embedkit-metrics-") as folder:
        os.environ[FOLDER_VARIABLE] = folder
        server = Granian(
            "embedkit",
            host,
            port,
            interface=Interfaces.ASGINL,
            workers=workers,
            http=HTTPModes.http1,
            http1_settings=HTTP1Settings(header_read_timeout=1000 * STALL_SECONDS, max_buffer_size=MOST_HEADER_BYTES),
            websockets=False,
            backpressure=MOST_CONNECTIONS,
            respawn_failed_workers=True,
            workers_kill_timeout=SHUTDOWN_SECONDS,
            log_level=LogLevels.error,
        )
        announce(f"Serving {routes} at http://{f'[{host}]' if ':' in host else host}:{port}")
        server.serve(target_loader=partial(_start_worker, options, no_auth), wrap_loader=False)
