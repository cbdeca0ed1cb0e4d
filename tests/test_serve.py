"""Drives examples/serve.py over HTTP, on a port of the loopback address."""

import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import ROOT

import embedkit as ek

pytestmark = pytest.mark.slow
NAMES = [f"item {number}" for number in range(2000)]


def vectors(count, version):
    """Every score in this model is `version` squared, so a reply that mixed two models would show it."""
    return np.full((count, 4), version / 2).tolist()


@pytest.fixture
def client():
    import httpx
    import uvicorn

    table, names = ek.Table("items", vectors(len(NAMES), 1)), ek.processors.Remap(NAMES)
    engine = ek.Engine([ek.Feature(name, table, processors=[names]) for name in ("history", "item")], threads=1)
    app = runpy.run_path(str(ROOT / "examples/serve.py"))["make_app"](engine)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False, timeout=60
            ) as its:
                yield its
        finally:
            server.should_exit = True
            thread.join()


def test_it_recommends_ranks_counts_and_takes_new_items(client):
    assert client.put("/items", json={"items": ["new"], "vectors": vectors(1, 5)}).json() == {"rows": 2001}
    reply = client.post("/recommend", json={"history": ["item 0", "nobody"], "count": 2}).json()
    assert reply == {"items": ["new", "item 1"], "scores": [5, 1]}
    reply = client.post("/rank", json={"history": ["item 0"], "items": ["item 7", "gone", "new"]}).json()
    assert reply == {"items": ["new", "item 7"], "scores": [5, 1], "unknown": ["gone"]}
    refused = client.put("/items", json={"items": ["a"], "vectors": [[1.0]]})
    assert refused.status_code == 422 and "4" in refused.json()["detail"]
    client.put("/items", json={"items": ["new"], "vectors": vectors(1, 6)})
    assert client.get("/stats").json() == {"history": {"ids": 3, "unknown": 1}, "item": {"ids": 3, "unknown": 1}}


def test_every_reply_comes_wholly_from_one_model(client):
    done = threading.Event()

    def ask(path, request):
        versions = set()
        while not done.is_set():
            reply = client.post(path, json={"history": NAMES[:1], **request}).json()
            (score,) = set(reply["scores"])
            versions.add(version := score**0.5)
            assert version.is_integer() and len(reply["items"]) == (1000 if path == "/recommend" else 199 + version)
        return versions

    added = [f"added {version}" for version in range(2, 20)]
    with ThreadPoolExecutor(2) as pool:
        askers = [
            pool.submit(ask, "/recommend", {"count": 1000}),
            pool.submit(ask, "/rank", {"items": NAMES[::10] + added}),
        ]
        try:
            for version in range(2, 20):
                items = NAMES + added[: version - 1]
                client.put("/items", json={"items": items, "vectors": vectors(len(items), version)}).raise_for_status()
        finally:
            done.set()
        assert all(len(asker.result()) > 1 for asker in askers)
