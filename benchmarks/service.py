"""`embedkit serve` against FastAPI and uvicorn around implicit. Each has one core, and `wrk` has the other."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from scipy import sparse

import embedkit as ek
from embedkit.models import ALS, split

from .public_data import gowalla
from .timing import duration, verdict

ROUNDS, SECONDS, DELTAS_A_SECOND = 3, 5, 2
SCRIPT = """
function request()
  local body = '{"user":' .. math.random(0, %d) .. '}'
  return wrk.format("POST", "/recommend", {["Content-Type"] = "application/json"}, body)
end
function done(all, latency)
  local failed = all.errors.status + all.errors.read + all.errors.write + all.errors.timeout + all.errors.connect
  print(all.requests / all.duration * 1e6, latency:percentile(99) / 1e6, failed)
end
"""


def peer():
    """The same vectors. An `async` route and a plain JSON reply are FastAPI's quickest way."""
    from fastapi import Body, FastAPI
    from fastapi.responses import JSONResponse
    from implicit.cpu.als import AlternatingLeastSquares

    app, model, seen = FastAPI(), AlternatingLeastSquares(64, num_threads=1), sparse.load_npz("seen.npz")
    engine = ek.load("model")
    model.user_factors = engine.select("user").lookup({"user": range(seen.shape[0])})
    model.item_factors = engine.select("item").lookup({"item": range(seen.shape[1])})

    @app.post("/recommend")
    async def recommend(user: int = Body(embed=True)):
        items, scores = model.recommend(user, seen[user], 10)
        return JSONResponse({"items": items.tolist(), "scores": scores.tolist()})

    return app


def _ask(url):
    request = urllib.request.Request(f"{url}/recommend", b'{"user": 5}', {"content-type": "application/json"})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))


@contextmanager
def _running(folder, core, *command):
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    line = ["taskset", "-c", str(core), sys.executable, "-m", *command, "--port", str(port)]
    with subprocess.Popen(
        line, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    if _ask(url := f"http://127.0.0.1:{port}"):
                        break
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def _load(folder, url, deltas):
    """Requests a second, and the 99th percentile in seconds."""
    line = ["wrk", "-t1", "-c16", f"-d{SECONDS}s", "-s", folder / "script.lua", url]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as wrk:
        for path in deltas:
            path.rename(folder / "deltas" / path.name)
            time.sleep(1 / DELTAS_A_SECOND)
        rate, slowest, failed = map(float, wrk.stdout.read().splitlines()[-1].split())
    assert not failed
    return rate, slowest


def _write_files(folder):
    """Returns the deltas, each with a thousandth of the log, and the version that they lead to."""
    count, deltas = ROUNDS * SECONDS * DELTAS_A_SECOND, []
    train, later = split(gowalla()[0], fraction=count / 1000)
    (model := ALS(64, regularization=20, confidence=19, epochs=6).fit(train)).save(folder / "model")
    sparse.save_npz(folder / "seen.npz", train)
    (folder / "script.lua").write_text(SCRIPT % (train.shape[0] - 1))
    (folder / "deltas").mkdir()
    for number in range(count):
        since, (users, items) = model.version, (its[number::count] for its in later.nonzero())
        deltas.append(folder / f"{number:03}")
        model.partial_fit({"user": users, "item": items}).save_delta(deltas[-1], since)
    return deltas, model.version


def service():
    first_core, last_core = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        deltas, version = _write_files(folder := Path(name))
        os.sched_setaffinity(0, {last_core})
        quiet = "--no-access-log", "--log-level", "error"
        with (
            _running(folder, first_core, "uvicorn", "--factory", f"{__name__}:peer", *quiet) as theirs,
            _running(folder, first_core, "embedkit", "serve", "model", "--deltas", "deltas") as ours,
        ):
            assert _ask(ours)["items"] == _ask(theirs)["items"]
            each = SECONDS * DELTAS_A_SECOND
            rounds = [
                [_load(folder, *its) for its in [(theirs, []), (ours, []), (ours, deltas[start : start + each])]]
                for start in range(0, len(deltas), each)
            ]
            assert _ask(ours)["version"] == version
    medians = [list(map(statistics.median, zip(*its, strict=True))) for its in zip(*rounds, strict=True)]
    (peer_rate, peer_slowest), (rate, slowest), (_, slowest_with_deltas) = medians
    targets = {
        "FastAPI and uvicorn around implicit": "",
        "`embedkit serve`": f"requests {verdict(rate / peer_rate, 3)}; percentile {verdict(peer_slowest / slowest, 3)}",
        "The same, with two deltas a second": verdict(slowest_with_deltas / slowest, 2, at_most=True),
    }
    for (server, target), (rate, slowest) in zip(targets.items(), medians, strict=True):
        figures = {"Requests a second": f"{rate:,.0f}", "Gain": f"{rate / peer_rate:.2f}×"}
        yield {"Server": server, **figures, "99th percentile": duration(slowest), "Target": target}
