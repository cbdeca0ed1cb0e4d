"""A follower, driven by hand, while its files change."""

import os
import shutil

import pytest
from made_up import clicks
from servers import fitted

import embedkit as ek
from embedkit.serving import following
from embedkit.serving.options import Options


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("deltas", "filters"):
        os.mkdir(folder)
    (model := fitted()).save("model")
    return model


@pytest.fixture
def follower(model):
    return new_follower()


def new_follower(mmap=False):
    return following.Follower(Options("model", "deltas", "filters", [], None, "dot", mmap))


def update(model, path, user=7):
    since = model.version
    return model.partial_fit({"user": [user], "item": ["i1"]}).save_delta(path, since)


def caught_up(follower):
    follower.catch_up()
    follower.catch_up()
    return follower.served.engine.version, {kind: its for kind, its in follower.refused().items() if its}


def test_a_gap_is_shown_until_it_closes_and_a_late_worker_catches_up(model, follower):
    start = model.version
    update(model, "first")
    update(model, "deltas/a")
    version, refused = caught_up(follower)
    assert version == start and "before it is missing" in refused["deltas"]["a"]
    os.rename("first", "deltas/b")
    assert caught_up(follower) == (model.version, {}) and new_follower().served.engine.version == model.version


def test_half_copied_and_foreign_deltas(model, follower, tmp_path):
    start = model.version
    update(fitted(seed=1), "deltas/foreign")
    update(model, "whole")
    for name in ("half", ".hidden", "copy.part"):
        (tmp_path / "deltas" / name).write_bytes((tmp_path / "whole").read_bytes()[:-100])
    version, refused = caught_up(follower)
    assert version == start and refused["deltas"].keys() == {"half", "foreign"}
    assert 'embedkit_refused_files{kind="deltas"} 2' in follower.metrics.text().decode()
    shutil.copy("whole", "deltas/half")
    os.remove("deltas/foreign")
    assert caught_up(follower) == (model.version, {})


def test_it_goes_on_after_an_error_of_the_system(model, follower, monkeypatch, caplog):
    monkeypatch.setattr(following, "RETRY_SECONDS", 0)
    os.rename("deltas", "away")
    assert "No such file" in caught_up(follower)[1]["deltas"]["deltas"] and caplog.text.count("tried again") == 1
    os.rename("away", "deltas")
    update(model, "deltas/1")
    with monkeypatch.context() as patch:
        patch.setattr(ek.Engine, "apply", lambda *_: os.read(-1, 1))
        assert "Bad file descriptor" in caught_up(follower)[1]["deltas"]["1"]
    assert caught_up(follower) == (model.version, {})


def test_a_bad_model_file_leaves_the_old_model_serving(model, follower, tmp_path):
    (other := fitted(seed=1)).save("other")
    ek.models.FactorizationMachine(epochs=1).fit(clicks(100)).save("clicks")
    whole, before = (tmp_path / "other").read_bytes(), follower.served.answer("/recommend", [b'{"user": 1000}'], False)
    for content in (whole[:-9], whole[:-9] + b"123456789", b"", b"user,item", (tmp_path / "clicks").read_bytes()):
        (tmp_path / "model").write_bytes(content)
        version, refused = caught_up(follower)
        assert version == model.version and refused["model"].keys() == {"model"}
        assert follower.served.answer("/recommend", [b'{"user": 1000}'], False) == before
    (tmp_path / "model").write_bytes(whole)
    assert caught_up(follower) == (other.version, {})


def test_a_mapped_file_that_is_written_over_gives_503_until_it_is_whole(model, tmp_path):
    follower, whole = new_follower(mmap=True), (tmp_path / "model").read_bytes()
    for content, status in [(whole[:3000], 503), (whole, 200)]:
        (tmp_path / "model").write_bytes(content)
        follower.catch_up()
        assert follower.served.answer("/recommend", [b"{}"], False)[0].status == status


def test_a_file_that_the_deltas_have_reached_is_not_loaded_again_but_a_rollback_is(model, follower):
    served, start = follower.served, model.version
    shutil.copy("model", "backup")
    update(model, "deltas/1")
    model.save("model")
    assert caught_up(follower) == (model.version, {}) and follower.served is served
    model.save("model", format="int8")
    assert caught_up(follower) == (model.version, {}) and follower.served.engine.tables["items"].format == "int8"
    os.remove("deltas/1")
    os.rename("backup", "model")
    assert caught_up(follower) == (start, {})


def test_filters_follow_their_files_and_outlive_a_model(model, follower, tmp_path, caplog):
    def allowed():
        caught_up(follower)
        return {name: its.ids for name, its in follower.served.filters.items()}

    (stock := tmp_path / "filters/eu.west.csv").write_text("Price;Item\n3;i1\n\n4;i2\n")
    assert allowed() == {"eu.west": {"i1", "i2"}}
    stock.write_text("i3\n")
    follower.catch_up()
    assert follower.served.filters["eu.west"].ids == {"i1", "i2"} and allowed() == {"eu.west": {"i3"}}
    stock.write_text("i4\nprivate \n")
    fitted(seed=1).save("model")
    assert allowed() == {"eu.west": {"i3"}} and "line 2" in follower.refused()["filters"]["eu.west.csv"]
    assert "eu.west.csv" in caplog.text and "private" not in caplog.text
    stock.unlink()
    assert allowed() == {} and not follower.refused()["filters"]
