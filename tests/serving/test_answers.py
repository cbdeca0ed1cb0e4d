"""What each route answers, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pyarrow as pa
import pytest
from made_up import clicks
from servers import eventually, fitted, serving

import embedkit as ek
from embedkit.serving.messages import ARROW

MODEL, STOCK = fitted(), [f"i{n}" for n in range(0, 90, 2)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    MODEL.save((folder := tmp_path_factory.mktemp("als")) / "model")
    (folder / "filters").mkdir()
    (folder / "filters/in_stock.txt").write_text("\n".join(STOCK))
    with serving(folder, "model", "--filters", "filters") as server:
        yield server


def as_reply(found):
    return {"items": found[0], "scores": found.scores.tolist(), "source": found.sources[0], "version": found.version}


def stream(table, **options):
    with pa.ipc.new_stream(
        sink := pa.BufferOutputStream(), table.schema, options=pa.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table)
    return {"content": sink.getvalue().to_pybytes(), "headers": {"content-type": ARROW}}


WISHES = [
    ({"user": 1000}, lambda: MODEL.recommend([1000])),
    ({"user": 1001, "exclude": ["i7", "i13", "x"]}, lambda: MODEL.recommend([1001], exclude=[["i7", "i13"]])),
    ({"user": 2**64 - 1}, lambda: MODEL.recommend([None])),
    ({}, lambda: MODEL.recommend([None])),
    ({"history": ["i1", "i7"]}, lambda: MODEL.recommend(history=[["i1", "i7"]])),
    ({"user": 1002, "history": ["i3"], "k": 3}, lambda: MODEL.recommend([1002], 3, history=[["i3"]])),
    ({"user": 1003, "filter": "in_stock"}, lambda: MODEL.recommend([1003], allow=STOCK)),
    ({"user": 1003, "allow": ["i88", "i89"], "filter": "in_stock"}, lambda: MODEL.recommend([1003], allow=["i88"])),
    ({"user": 1003, "allow": []}, lambda: MODEL.recommend([1003], allow=[])),
]


def test_each_of_many_requests_at_once_gets_its_own_answer(server):
    wishes = [(wish, as_reply(wanted())) for wish, wanted in WISHES] + [({"user": "1000"}, None)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda its: server.client.post("/recommend", json=its[0]), wishes * 30))
    for reply, (_, wanted) in zip(replies, wishes * 30, strict=True):
        assert (reply.json() if wanted else reply.status_code) == (wanted or 422)


def test_similar_items(server):
    assert server.post("/similar", item="i4", k=5, filter="in_stock") == as_reply(MODEL.similar(["i4"], 5, allow=STOCK))
    assert server.post("/similar", item="unknown")["source"] == "none"


def test_lookups_in_json_and_arrow(server):
    columns = {"item": ["i1", "x", None], "tags": [["taste 1"], [], None]}
    wanted = MODEL.engine.lookup(columns, shared={"user": [1000]})
    reply = server.post("/lookup", columns=columns, shared={"user": [1000]})
    np.testing.assert_array_equal(np.hstack(list(reply["vectors"].values())), wanted)
    alone = server.post("/lookup", columns={"item": columns["item"]}, features=["item"])
    assert alone["vectors"] == {"item": reply["vectors"]["item"]}
    table = pa.table(columns | {"user": [1000] * 3, "item": pa.array(columns["item"]).dictionary_encode()})
    found = pa.ipc.open_stream(server.client.post("/lookup", **stream(table)).content).read_all()
    assert found.to_pydict() == MODEL.engine.to_arrow(wanted).to_pydict()
    assert found.schema.metadata[b"version"].decode() == reply["version"] == MODEL.version


def test_the_openapi_document_describes_the_requests_and_the_replies(server):
    document = server.client.get("/openapi.json").json()

    def check(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )

    bodies = {"/lookup": {"columns": {"user": [1], "item": ["i1"], "tags": [["a"]]}}, "/similar": {"item": "i1"}}
    for path, body in [*bodies.items(), *(("/recommend", wish) for wish, _ in WISHES)]:
        operation = document["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(server.post(path, **body), operation["responses"]["200"])
        check(server.client.post(path, json={"x": 1}).json(), operation["responses"]["default"])
        with pytest.raises(jsonschema.ValidationError):
            check(body | {"x": 1}, operation["requestBody"])
    for path in ("/model", "/health/live", "/health/ready"):
        check(server.client.get(path).json(), document["paths"][path]["get"]["responses"]["200"])
    assert "/predict" not in document["paths"]


def many_nulls():
    return pa.table({"tags": pa.ListArray.from_arrays([0, 2**31 - 1], pa.nulls(2**31 - 1))})


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/recommend", b'{"user": ', 400, "truncated"),
        ("/recommend", b'{"user": "\xff"}', 400, "UTF-8"),
        ("/recommend", b'{"user": NaN}', 400, "malformed"),
        ("/recommend", b'{"usr": 1}', 422, "usr"),
        ("/recommend", b'{"user": 1.5}', 422, "$.user"),
        ("/recommend", b'{"user": true}', 422, "$.user"),
        ("/recommend", b'{"user": %d}' % 2**70, 422, "64"),
        ("/recommend", b'{"k": 1001}', 422, "$.k"),
        ("/recommend", b'{"history": [%s"a"]}' % (b'"a",' * 10_000), 422, "10000"),
        ("/recommend", b'{"filter": "sold"}', 422, "in_stock"),
        ("/recommend", b'{"filter": "in_stock", "allow": [1]}', 422, "integer"),
        ("/recommend", b"[" * 10**6, 422, "object"),
        ("/lookup", b'{"columns": {"a": ' + b"[" * 10**6, 422, "array"),
        ("/lookup", b'{"columns": {"user": [1]}}', 422, "item"),
        ("/lookup", b" " * (2**21 + 1), 413, "2,097,152"),
        ("/lookup", lambda: {"content": iter([b" " * 2**20] * 3)}, 413, "2,097,152"),
        ("/lookup", lambda: stream(pa.table({"user": [1]}), compression="zstd"), 422, "compressed"),
        ("/lookup", lambda: stream(pa.table({"user": pa.nulls(10**9)})), 413, "rows"),
        ("/lookup", lambda: stream(many_nulls()), 413, "values"),
        ("/lookup", lambda: stream(pa.table({"user": [{"a": 1}]})), 422, "struct"),
        ("/lookup", lambda: {"content": b"ARROW1", "headers": {"content-type": ARROW}}, 400, "Arrow"),
        ("/recommend", lambda: stream(pa.table({"user": [1]})), 415, "/lookup"),
        ("/predict", b"{}", 404, "/recommend"),
        ("/model", b"{}", 405, "GET"),
        ("/recommend", lambda: {"headers": {"host": "elsewhere.example"}}, 403, "--no-auth"),
    ],
    ids=lambda its: "" if isinstance(its, bytes) else None,
)
def test_refusals(server, path, body, status, message):
    reply = server.client.post(path, **body() if callable(body) else {"content": body})
    assert reply.status_code == status and message in reply.json()["error"] and len(reply.content) < 500
    assert server.post("/recommend", user=1000)["source"] == "model"


def test_a_factorization_machine_predicts(tmp_path):
    (model := ek.models.FactorizationMachine(4, epochs=2).fit(clicks())).save(tmp_path / "model")
    body = {"columns": {"ad": [1, 2, 99], "price": [0.5, None, 1]}, "shared": {"city": ["c1"]}}
    with serving(tmp_path, "model") as server:
        wanted = model.predict(body["columns"], shared=body["shared"]).tolist()
        assert server.post("/predict", **body) == {"probabilities": wanted, "version": model.version}


def test_any_engine_with_a_query_a_key_and_ids_of_64_bits(tmp_path, rng):
    ids = [2**64 - 1, 2**63 + 1, 2**53 + 1, 5]
    films, table = ek.processors.Remap(np.array(ids, np.uint64)), ek.Table("films", rng.normal(size=(4, 300)))
    features = [ek.Feature(name, table, processors=[films]) for name in ("seen", "film")]
    ek.save(engine := ek.Engine([*features, ek.Feature("flag", ek.Table("flags", [[1.0]]))]), tmp_path / "model")
    with serving(tmp_path, "model", "--query", "seen", "--items", "film", EMBEDKIT_API_KEY="s3cret") as server:
        for header in ("", "Bearer s3cre", "Basic s3cret"):
            for path in ("/model", "/metrics", "/openapi.json", "/recommend", "/nowhere"):
                assert server.client.get(path, headers={"authorization": header}).status_code == 401
        server.client.headers["authorization"] = "Bearer s3cret"
        wanted = engine.recommend({"seen": [ids[:2]]}, query="seen", items="film", exclude=[[5]])
        assert server.post("/recommend", columns={"seen": [ids[:2]]}, exclude=[5]) == as_reply(wanted)
        assert "one row" in server.client.post("/recommend", json={"columns": {"seen": ids}}).text
        reply = server.client.post("/lookup", json={"columns": dict.fromkeys(["seen", "film", "flag"], [0] * 2000)})
        assert reply.status_code == 413 and "1,744 rows" in reply.text
        server.post("/recommend", columns={"seen": [[5, 123456789]]})
        eventually(lambda: server.metric('unknown_ids_total{feature="seen"}') == 1)
        assert "123456789" not in server.log + server.client.get("/metrics").text and "s3cret" not in server.log
