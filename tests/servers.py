"""The real command on a free port of the loopback address."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import httpx
from made_up import catalogue, listens

from embedkit.models import ALS


def fitted(seed=0):
    return ALS(16, regularization=2, confidence=4, epochs=4, seed=seed).fit(listens(), items=catalogue(range(92)))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        assert time.monotonic() < deadline
        time.sleep(0.03)


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.port = int(eventually(lambda: re.search(r"http://127.0.0.1:(\d+)", self.log))[1])
        self.client = self.new_client()

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def workers(self):
        """The ids of the processes that have said that they are ready."""
        return [int(its) for its in re.findall(r"worker (\d+): Ready", self.log)]

    def new_client(self, **options):
        return httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", trust_env=False, verify=False, timeout=30, **options
        )

    def post(self, path, **body):
        reply = self.client.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def facts(self):
        return self.client.get("/model").json()

    def metric(self, name):
        found = re.search(rf"^embedkit_{re.escape(name)} (.*)$", self.client.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def connect(self, data=b""):
        (connection := socket.create_connection(("127.0.0.1", self.port), timeout=30)).sendall(data)
        return connection


@contextmanager
def serving(folder, *arguments, workers=1, **environment):
    command = [sys.executable, "-m", "embedkit", "serve", *arguments, "--port", "0", "--workers", str(workers)]
    with open(log_path := folder / "server.log", "w") as log:
        options = {"cwd": folder, "env": os.environ | {"TMPDIR": str(folder)} | environment, "start_new_session": True}
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
    try:
        server = Server(process, log_path)
        eventually(lambda: len(server.workers) == workers and server.client.get("/health/ready"))
        with closing(server.client):
            yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
