"""Drives examples/serve.py over HTTP, on a port of the loopback address."""

import itertools
import json
import runpy
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from reference import ROOT

import embedkit as ek

pytestmark = pytest.mark.slow
NAMES = [f"item {number}" for number in range(2000)]


def vectors(count, version):
    """Every score in this model is `version` squared, so a reply that mixed two models would show it."""
    return np.full((count, 4), version / 2).tolist()


@pytest.fixture(scope="module")
def serve():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/serve.py")))


@contextmanager
def client_of(app):
    import httpx
    import uvicorn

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


@pytest.fixture
def client(serve):
    table, names = ek.Table("items", vectors(len(NAMES), 1)), ek.processors.Remap(NAMES)
    engine = ek.Engine([ek.Feature(name, table, processors=[names]) for name in ("history", "item")], threads=1)
    with client_of(serve.make_app(engine)) as its:
        yield its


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


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/recommend", r'{"history": ["a", "\ud800"]}', "history.1"),
        ("/recommend", r'{"history": [], "count": "\ud800"}', "count"),
        ("/recommend", '{"history": [], "count": NaN}', "count"),
        ("/recommend", json.dumps({"history": ["a"] * 10_001}), "at most 10000"),
        ("/recommend", json.dumps({"history": ["a" * 1001]}), "at most 1000"),
        ("/rank", r'{"history": [], "items": ["\udfff"]}', "items.0"),
        ("/rank", json.dumps({"history": [], "items": [0] * 10_000}), "items.0"),
        ("/rank", "{", "JSON"),
        ("/items", r'{"items": ["\ud800"], "vectors": [[1, 1, 1, 1]]}', "items.0"),
        ("/items", '{"items": ["a"], "vectors": [[NaN, 1, 1, 1]]}', "nan"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_request_gets_a_short_refusal(client, path, body, message):
    method = "PUT" if path == "/items" else "POST"
    reply = client.request(method, path, content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 422 and message in reply.json()["detail"] and len(reply.text) < 300


def test_requests_with_nothing_in_them_and_at_the_limit(client):
    assert client.post("/recommend", json={"history": ["nobody"], "count": 1}).json() == {"items": [], "scores": []}
    assert client.post("/recommend", json={"history": NAMES * 5}).json() == {"items": [], "scores": []}
    assert client.post("/rank", json={"history": [], "items": []}).json() == {"items": [], "scores": [], "unknown": []}


@pytest.mark.parametrize("headers", [{}, {"content-length": str(100 << 20)}], ids=["chunked", "with a length"])
def test_a_huge_body_is_refused_in_little_memory(client, headers):
    client.get("/stats")
    tracemalloc.start()
    try:
        body = itertools.repeat(b'"a",' * (1 << 14), 1600)
        reply = client.post("/recommend", content=body, headers=headers | {"content-type": "application/json"})
        assert reply.status_code == 413 and tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def publish(tmp_path):
    """Writes the model "base". `publish(path)` trains "a" and admits one more item, and writes that delta."""
    table, names = ek.Table("items", np.zeros((64, 1))), ek.processors.Vocabulary(64)
    engine = ek.Engine([ek.Feature(name, table, processors=[names]) for name in ("history", "item")])
    trainer = ek.training.Trainer(engine, ek.training.SGD(1), init=0, track_changes=True)

    def step(items, gains):
        trainer.step(trainer.prepare({"item": items}, features=["item"]), -np.array(gains, float)[:, None])

    def write(path):
        """After n deltas, "a" has the vector [n + 1], and so has the item "new n"."""
        since, number = engine.version, names.count
        step(["a", f"new {number}"], [1, number + 1])
        return trainer.save_delta(path, since)

    step(["a"], [1])
    ek.save(engine, tmp_path / "base")
    (tmp_path / "deltas").mkdir()
    return write


def test_it_follows_a_folder_of_deltas(serve, publish, tmp_path, caplog):
    folder, engine = tmp_path / "deltas", ek.load(tmp_path / "base")
    publish(folder / "01")

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition(stats := client.get("/stats").json()["deltas"]):
            assert time.monotonic() < deadline, stats
            time.sleep(0.01)
        return stats

    def best():
        reply = client.post("/recommend", json={"history": ["a"], "count": 1}).json()
        return reply["items"] + reply["scores"]

    with client_of(serve.make_app(engine, serve.DeltaFollower(engine, folder, seconds=0.01))) as client:
        assert best() == ["new 1", 4]
        assert client.put("/items", json={"items": ["b"], "vectors": [[1]]}).status_code == 409
        publish(folder / ".02")
        (folder / "02.partial").write_bytes((folder / ".02").read_bytes())
        (folder / "00-notes").write_text("not a delta")
        last = publish(folder / "03")
        stats = wait_for(lambda stats: "03" in stats["refused"])
        assert list(stats["refused"]) == ["00-notes", "03"] and "missing" in stats["refused"]["03"]
        assert best() == ["new 1", 4]

        (folder / ".02").rename(folder / "02")
        stats = wait_for(lambda stats: "03" not in stats["refused"])
        assert (stats["version"], stats["applied"], list(stats["refused"])) == (last, 3, ["00-notes"])
        assert best() == ["new 3", 16]
        (folder / "00-notes").unlink()
        wait_for(lambda stats: not stats["refused"])
    assert len([record for record in caplog.records if record.name == "serve"]) == 2


def test_a_delta_between_the_lookup_and_the_search_repeats_both(serve, publish, tmp_path, monkeypatch):
    engine, search = ek.load(tmp_path / "base"), ek.Engine.top_k
    publish(tmp_path / "delta")

    def search_after_the_delta(*arguments, **options):
        engine.apply(tmp_path / "delta")
        return search(*arguments, **options)

    monkeypatch.setattr(ek.Engine, "top_k", search_after_the_delta)
    reply = serve.at_one_version(engine, serve.recommended, serve.Wish(history=["a"]))
    assert reply == {"items": ["new 1"], "scores": [4]}
