import runpy
import subprocess
import sys

import pytest
from reference import FORMATS, ROOT

read_ratings = runpy.run_path(str(ROOT / "examples/ratings.py"))["read_ratings"]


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
