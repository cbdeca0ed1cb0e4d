import re
import runpy
import subprocess
import sys

import pytest
from reference import FORMATS, ROOT

read_ratings = runpy.run_path(str(ROOT / "examples/ratings.py"))["read_ratings"]


def demo(*arguments):
    return subprocess.run([sys.executable, ROOT / "examples/demo.py", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_demo_shows_a_newcomers_answers_changing():
    output = demo().stdout
    ours, popular = map(float, re.search(r"NDCG@20 +([\d.]+) +([\d.]+)", output).groups())
    assert ours > 1.3 * popular and "made up" in output
    assert re.findall(r'source "(\w+)"', output) == ["model", "popular", "model"]
    liked, recommended = (set(re.findall(r"The \w+ (\w+) \(", its)) for its in output.split("liked:")[-1].split("POST"))
    assert liked == recommended  # a made-up title ends in a word for its genre


@pytest.mark.slow
@pytest.mark.parametrize(("lines", "message"), [("1,2,3,4\n", "too few"), ("1,x,3,4\n", "line 2")])
def test_the_demo_says_what_is_wrong_with_a_file(tmp_path, lines, message):
    (tmp_path / "r.csv").write_text(f"userId,movieId,rating,timestamp\n{lines}")
    result = demo(tmp_path / "r.csv")
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_made_up_files_never_replace_real_ones(tmp_path):
    (tmp_path / "movies.csv").write_text("mine")
    subprocess.run([sys.executable, ROOT / "examples/ratings.py", tmp_path], check=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_every_format_beats_popularity_on_synthetic_ratings():
    output = subprocess.check_output([sys.executable, ROOT / "examples/recommend.py", "--epochs", "3"], text=True)
    rows = {line.split()[0]: line.split() for line in output.splitlines() if line}
    assert "synthetic" in output
    assert all(float(rows[format][2]) > 1.5 * float(rows["popularity"][1]) for format in FORMATS)


@pytest.mark.parametrize(
    "content",
    [
        b"userId,movieId,rating,timestamp\n1,2,3.5,4\n",
        "Export\r\n\r\nUser ID;Movie ID;Rating;Timestamp\r\n1; 2;3,5;4\r\n;;;\r\n".encode("utf-16"),
        '"timestamp"\t"rating"\t"note"\t"item"\t"user"\n4\t3.5\tx\t2.0\t1'.encode("utf-8-sig"),
    ],
)
def test_ratings_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "r.csv").write_bytes(content)
    assert read_ratings(tmp_path / "r.csv").tolist() == [(1, 2, 3.5, 4)]


@pytest.mark.parametrize("line", ["1,2,,4", "1,2.5,3,4", "1,2,3,5,4", "1,2,nan,4", "1,2"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "r.csv").write_text(f"userId,movieId,rating,timestamp\n1,2,3,4\n{line}\n")
    with pytest.raises(ValueError, match="line 3"):
        read_ratings(tmp_path / "r.csv")


def test_a_few_ratings_with_titles(tmp_path):
    lines = [f"{user},{item},5,{item}" for user in (1, 2) for item in range(user, 4 * user)]
    (tmp_path / "r.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n2,"Heat, The",Crime\n4,Amélie,\n', "utf-8")
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/recommend.py", tmp_path / "r.csv"], encoding="utf-8"
    )
    liked, recommended = output.split("and is recommended")
    assert "  Heat, The\n" in liked and "  Amélie\n" in recommended and "Heat" not in recommended
