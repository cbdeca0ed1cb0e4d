"""The command's life: starting, load, kills, stalled clients and stopping."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from servers import eventually, fitted, serving

import embedkit as ek
from embedkit.cli.main import main
from embedkit.serving import options

USERS = [1000, 1001, 1002, 7]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("deltas")
    (model := fitted()).save("model")
    return model


def request(path, body, length=None):
    return b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (path, length or len(body), body)


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(status) and not status.startswith("Z")


@pytest.mark.parametrize(
    ("line", "key", "message"),
    [
        ("model --port {taken}", None, "the port is taken"),
        ("model --port 0 --host 0.0.0.0", None, "set EMBEDKIT_API_KEY, or pass --no-auth"),
        ("model --port 0", "", "not empty"),
        ("missing --port 0", None, "missing"),
        ("model --port 0 --deltas no/where", None, "no/where"),
        ("model --port 0 --filters nowhere", None, "no folder nowhere"),
        ("model --port 0 --query user", None, "go together"),
        ("model --port 0 --query usr --items item", None, "usr"),
        ("model --workers 0", None, "--workers"),
    ],
)
def test_what_cannot_start_is_one_line(model, capsys, monkeypatch, line, key, message):
    if key is not None:
        monkeypatch.setenv(options.KEY_VARIABLE, key)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert main(["serve", *line.format(taken=taken.getsockname()[1]).split()]) == 1
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1


def test_a_missing_extra_is_one_line(model, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "granian", None)
    assert main(["serve", "model"]) == 1 and "serving needs granian; install" in capsys.readouterr().err


@pytest.mark.slow
def test_under_load_every_reply_is_that_of_its_version_while_the_files_change(model, tmp_path):
    wanted, replies, stop = {}, [], threading.Event()

    def remember(model):
        found = model.recommend(USERS, 5)
        scores = [its.tolist() for its in np.split(found.scores, found.offsets[1:-1])]
        wanted[model.version] = dict(zip(USERS, zip(found.tolist(), scores, strict=True), strict=True))

    def ask(user):
        with server.new_client(headers={"connection": "close"}) as client:
            while not stop.is_set():
                replies.append((user, client.post("/recommend", json={"user": user, "k": 5}).raise_for_status().json()))

    remember(model)
    with serving(tmp_path, "model", "--deltas", "deltas", workers=2) as server, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(ask, user) for user in USERS * 2]
        try:
            for step in range(10):
                if step == 5:
                    (model := fitted(seed=1)).save("model")
                else:
                    since = model.version
                    model.partial_fit({"user": USERS, "item": [f"i{step}"] * 4}).save_delta(f"deltas/{step}", since)
                remember(model)
                eventually(lambda version=model.version: replies and replies[-1][1]["version"] == version)
        finally:
            stop.set()
        for client in clients:
            client.result()
        assert all(wanted[its["version"]][user] == (its["items"], its["scores"]) for user, its in replies)
        assert server.metric('requests_total{route="/recommend",status="200"}') == len(replies)
        assert server.metric('request_seconds_count{route="/recommend"}') == len(replies)
        popular = sum(its["source"] == "popular" for _, its in replies)
        assert server.metric('recommendations_total{source="popular"}') == popular > 0
        eventually(lambda: server.metric('unknown_ids_total{feature="user"}') == popular)
        assert 0 <= server.metric("newest_delta_age_seconds") < 100


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced_and_waits_for_a_sound_file(model, tmp_path):
    with serving(tmp_path, "model", "--deltas", "deltas", workers=2) as server:
        since, sound = model.version, Path("model").read_bytes()
        model.partial_fit({"user": [7], "item": ["i1"]}).save_delta("deltas/1", since)
        Path("model").write_bytes(sound[:999])
        os.kill(server.workers[0], signal.SIGKILL)
        eventually(lambda: "Cannot start" in server.log and server.facts()["version"] == model.version)
        with server.new_client(headers={"connection": "close"}) as client:
            assert {client.post("/recommend", json={"user": 7}).json()["source"] for _ in range(20)} == {"model"}
        Path("model").write_bytes(sound)
        eventually(lambda: len(server.workers) == 3)
        assert f"worker {server.workers[2]}: Ready at version {model.version}" in server.log
        server.process.kill()
        eventually(lambda: not any(map(is_running, server.workers)))


@pytest.mark.slow
def test_stalled_clients_hold_up_nobody_and_are_dropped(model, tmp_path):
    with serving(tmp_path, "model") as server:
        starts = [b"", b"POST /recommend HTTP/1.1\r\nHo", request(b"/recommend", b'{"us', 100)]
        connections = [server.connect(start) for start in starts * 100]
        assert server.post("/recommend", user=1000)["source"] == "model"
        assert not select.select(connections[-3:], [], [], 0)[0]
        for connection, start in zip(connections, starts * 100, strict=True):
            with connection, connection.makefile("rb") as file:
                assert b" 408 " in file.read() or start != starts[2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")
def test_clients_that_do_not_read_share_a_cap_on_memory_and_are_dropped(tmp_path, rng):
    ek.save(ek.Engine([ek.Feature("a", ek.Table("a", rng.normal(size=(9, 100))))]), tmp_path / "model")
    largest = request(b"/lookup", json.dumps({"columns": {"a": [1] * 10_000}}).encode())
    with serving(tmp_path, "model") as server, ExitStack() as stack:
        server.post("/lookup", columns={"a": [1]})
        files = len(os.listdir(open_files := f"/proc/{server.workers[0]}/fd"))
        statuses = [stack.enter_context(server.connect(largest)).recv(12)[-3:] for _ in range(5)]
        assert statuses[0] == b"200" and statuses[-1] == b"503" and server.post("/lookup", columns={"a": [1]})
        server.client.close()
        eventually(lambda: len(os.listdir(open_files)) < files)


@pytest.mark.slow
def test_overload_gets_503_and_sigterm_lets_requests_end(tmp_path, rng):
    ek.save(ek.Engine([ek.Feature("a", ek.Table("a", rng.normal(size=(9, 100))))]), tmp_path / "model")
    heavy = request(b"/lookup", json.dumps({"columns": {"a": [1] * 4000}}).encode())
    with serving(tmp_path, "model") as server:
        connections, statuses = [server.connect(heavy) for _ in range(2 * options.MOST_WAITING)], set()
        assert server.client.get("/health/live").status_code == 200
        for connection in connections:
            with connection:
                statuses.add(connection.recv(12)[-3:])
        assert statuses == {b"200", b"503"}

        body = b'{"columns": {"a": [1]}}'
        with server.connect(request(b"/lookup", body[:5], len(body))) as late, server.connect(heavy[:-9]):
            server.post("/lookup", columns={"a": [1]})
            server.process.terminate()
            time.sleep(0.5)
            late.sendall(body[5:])
            assert late.recv(12) == b"HTTP/1.1 200" and server.process.wait(options.SHUTDOWN_SECONDS + 10) == 0
        assert not any(map(is_running, server.workers)) and "Traceback" not in server.log


@pytest.mark.slow
def test_the_application_can_be_mounted_in_another(model):
    fastapi, testing = pytest.importorskip("fastapi"), pytest.importorskip("starlette.testclient")
    (outer := fastapi.FastAPI()).mount("/model", ek.serving.make_app("model", deltas="deltas", api_key="k"))
    since = model.version
    model.partial_fit({"user": [7], "item": ["i1"]}).save_delta("deltas/1", since)
    with testing.TestClient(outer, headers={"authorization": "Bearer k"}) as client:
        eventually(lambda: client.get("/model/model").json()["version"] == model.version)
        assert client.post("/model/recommend", json={"user": 7}).json()["items"] == model.recommend([7])[0]
