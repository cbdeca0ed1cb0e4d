"""`train`, `update`, `predict`, and `recommend` on a ready model."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import bits, catalogue, clicks, listens, taste_of

from embedkit.models import ALS, FactorizationMachine, load

LOG, ITEMS = listens(), catalogue(range(96))
FILMS = pd.DataFrame({"item": ITEMS["item"], "tags": ["|".join(its) for its in ITEMS["tags"]]})
QUICK = "--dim 8 --epochs 3 --regularization 2 --confidence 4"
TRAIN = f"train als log.csv model --user user --item item {QUICK}"


def in_python(log=LOG, **arguments):
    return ALS(8, regularization=2, confidence=4, epochs=3).fit(log, **arguments)


@pytest.fixture
def trained(command):
    LOG.to_csv("log.csv", index=False)
    FILMS.to_csv("films.csv", index=False)
    command(f"{TRAIN} --items films.csv --list tags=|")
    Path("new.csv").write_text("user,item\n7,i2\n7,i8\n7,i14\n")


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_csv(path),
        lambda frame, path: frame.rename(columns=str.upper).to_csv(path, sep=";", index=False, encoding="utf-8-sig"),
        lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16", lineterminator="\r\n"),
        lambda frame, path: Path(path).write_text(
            "Export of May\n\n" + frame.to_csv(index=False).replace("\n", "\n,\n\n", 4)
        ),
    ],
)
def test_files_as_people_save_them_give_the_model_that_python_does(command, save):
    save(LOG, "log.csv")
    save(FILMS, "films.csv")
    assert "Wrote model: ALS(dim=8" in command(f"{TRAIN} --items films.csv --list tags=|")
    assert bits(load("model")) == bits(in_python(items=ITEMS))


def test_parquet_with_weights_and_users(command):
    (log := LOG.assign(plays=np.arange(len(LOG)) % 5)).to_parquet("log.parquet")
    (people := pd.DataFrame({"user": range(1000, 1100), "age": np.linspace(9, 90, 100)})).to_parquet("people.parquet")
    command(TRAIN.replace("log.csv", "log.parquet") + " --weight plays --users people.parquet")
    assert bits(load("model")) == bits(in_python(log, weight="plays", users=people))


def test_a_column_is_integers_only_if_every_cell_is_one_as_python_prints_it(command):
    Path("log.csv").write_text("user,item\n1,007\n1,7\n2,7\n")
    command(TRAIN)
    assert load("model").recommend([2]).tolist() == [["007"]]
    command(f"{TRAIN} --type user=text")
    assert load("model").recommend(["2"]).tolist() == [["007"]]


@pytest.mark.parametrize(("cells", "users"), [("1e1 10 20", 3), ("1.1 1.10 2", 3), ("7.0 7 8", 2), (f"{2**64} 1 2", 3)])
def test_ids_that_only_look_like_numbers_stay_apart(command, cells, users):
    Path("log.csv").write_text("user,item\n" + "".join(f"{cell},a\n" for cell in cells.split()))
    assert f"fitted on {users} users" in command(TRAIN)


def test_train_prints_validation_figures_beside_the_baselines(command):
    listens(400, 240, 16).to_csv("log.csv", index=False)
    assert "most popular" in command("train als log.csv model --user user --item item --dim 8")
    figures = command("train als log.csv model --user user --item item --dim 8 --json")["validation"]
    assert figures["ndcg"] > 2 * figures["popular_ndcg"]


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("user,item,w\n1,a,1\n\n2,b,-1\n", "--weight w", "log.csv: column 'w', line 4: the weight is -1"),
        ("user,item\n1,a\n,b\n", "", "line 3: it has a missing value"),
        ("user,item\n", "", "no rows"),
        ("who,item\n1,a\n", "", "'user'"),
        ("user,item\n1,a\n", "--items twice.csv", "twice.csv: column 'item' has 'a' in line 2 and again in line 4"),
        ("user,item\n1,a\n", "--list tags=|", "no column that is read"),
    ],
)
def test_bad_input_is_placed_in_its_file(refused, text, more, message):
    Path("log.csv").write_text(text)
    Path("twice.csv").write_text("item,x\na,1\nb,2\na,3\n")
    assert message in refused(f"{TRAIN} {more}")


def test_train_replaces_no_other_file(trained, refused):
    assert "log.csv" in refused(TRAIN.replace(" model ", " log.csv "))
    assert "films.csv" in refused(TRAIN.replace(" model ", " films.csv "))
    assert "cannot write" in refused(TRAIN.replace(" model ", " missing/model "))


def test_recommend_needs_no_flags_and_labels_the_fallback(trained, command):
    Path("users.csv").write_text("user\n1000\n5\n")
    command("recommend model users.csv out.parquet -k 3 --keep user")
    found = pd.read_parquet("out.parquet")
    assert found["items"].map(list).tolist() == load("model").recommend([1000, 5], 3).tolist()
    assert found["source"].tolist() == ["model", "popular"]


def test_convert_keeps_the_counts_exact(trained, command):
    command("convert model small --format bfloat16")
    command("update small new.csv")
    assert [load("small").engine.tables[name].format for name in ("items", "popularity")] == ["bfloat16", "float32"]


def test_update_replaces_the_model_and_writes_deltas_that_lead_to_it(trained, command):
    server = load("model", mmap=False)
    Path("more.csv").write_text("item,tags\ni200,taste 2|kind 1\n")
    Path("leavers.txt").write_text("1000\n")
    command("update model new.csv --deltas deltas")
    assert (
        command("update model --items more.csv --list tags=| --forget leavers.txt --deltas deltas --json")["forgotten"]
        == 1
    )
    assert sorted(os.listdir("deltas")) == ["000000001.safetensors", "000000002.safetensors"]
    assert all(server.apply(path) for path in sorted(Path("deltas").iterdir()))
    found = server.recommend([7, 1000], 3)
    assert {taste_of(its) for its in found[0]} == {2} == {taste_of(its) for its in server.similar(["i200"], 3)[0]}
    assert found.sources[1] == "popular" and (server.version, bits(server)) == (
        load("model").version,
        bits(load("model")),
    )


def test_update_refuses_what_does_not_fit(trained, refused):
    Path("bad.csv").write_text("user,item\n7,i2\nann,i3\n")
    assert "line 3" in refused("update model bad.csv --deltas deltas")
    Path("more.csv").write_text("item,tags\ni200,taste 2|kind 1\n")
    assert (
        "more.csv: line 2, column 'tags'" in (error := refused("update model --items more.csv")) and "--list" in error
    )
    assert "nothing to do" in refused("update model")
    assert "folder of its own" in refused("update model new.csv --deltas .")


def test_users_and_items_may_have_columns_of_one_name_and_other_kinds(command):
    Path("log.csv").write_text("user,item\nann,a\nbob,b\n")
    Path("users.csv").write_text("user,age,new\nann,0.5,TRUE\nbob,7.5,FALSE\n")
    Path("items.csv").write_text("item,age,new\na,3,soon\nb,4,no\n")
    assert re.search(r"user.age +2 buckets", command(f"{TRAIN} --users users.csv --items items.csv"))
    assert command("update model --users users.csv --items items.csv --json")["users_rows"] == 2


def test_an_erasure_does_not_miss_its_user_unnoticed(command, refused):
    Path("log.csv").write_text("user,item\nann,a\nbob,b\n")
    command(TRAIN)
    for line in ('"ann"', "ann,bob", "ann\t2024"):
        Path("leavers.txt").write_text(line)
        assert "is no user, but holds one" in refused("update model --forget leavers.txt")
    Path("leavers.txt").write_text("ann\ncy\n")
    os.chmod("model", 0o600)
    assert "forgotten: 1, not in the model: 1" in command("update model --forget leavers.txt --deltas deltas")
    assert os.stat("deltas/000000001.safetensors").st_mode & 0o777 == 0o600


def test_booleans_mean_the_same_in_every_format(command):
    (frame := clicks(300).assign(cheap=lambda its: its["price"] < 0.5)).to_csv("log.csv", index=False)
    frame.to_parquet("log.parquet")
    wanted = FactorizationMachine(epochs=1).fit(frame).predict(frame).tolist()
    for first, second in [("log.csv", "log.parquet"), ("log.parquet", "log.csv")]:
        command(f"train fm {first} model --label label --epochs 1")
        command(f"predict model {second} out.parquet")
        assert pd.read_parquet("out.parquet")["probability"].tolist() == wanted
        assert command(f"update model {second} --json")["log_rows"] == 300


KILLED_AT_A_RENAME = """
import os, signal, sys
from embedkit.cli.main import main

def hook(event, arguments, left=[int(sys.argv[1])]):
    if event == "os.rename":
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(hook)
main("update model new.csv --deltas deltas".split())
"""


@pytest.mark.parametrize("rename", [1, 2])
def test_a_kill_leaves_the_model_and_the_deltas_able_to_go_on(trained, command, rename):
    server = load("model", mmap=False)
    assert subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(rename)]).returncode == -signal.SIGKILL
    assert load("model").version == server.version
    Path("next.csv").write_text("user,item\n8,i1\n")
    assert command("update model next.csv --deltas deltas --json")["recovered"] == rename - 1
    assert all(server.apply(path) for path in sorted(Path("deltas").glob("0*.safetensors")))
    assert (server.version, bits(server)) == (load("model").version, bits(load("model")))


def test_a_click_model_from_training_to_predictions(command, refused):
    frame, news = clicks(), clicks(500, seed=1)
    frame.assign(label=frame["label"] > 0).to_csv("log.csv", index=False)
    news.to_csv("new.csv", index=False)
    assert "AUC" in command("train fm log.csv model --label label --dim 4")
    model = FactorizationMachine(4).fit(frame)
    assert bits(load("model")) == bits(model)
    command("update model new.csv --deltas deltas")
    command("predict model new.csv out.parquet --keep ad")
    found = pd.read_parquet("out.parquet")
    assert found["probability"].tolist() == model.partial_fit(news).predict(news).tolist()
    assert "for an ALS model" in refused("update model --forget new.csv")
    assert "needs --query" in refused("recommend model new.csv other.parquet")
    command("train fm log.csv two --label label --feature ad --feature city --epochs 1")
    assert "2 features" in repr(load("two"))
