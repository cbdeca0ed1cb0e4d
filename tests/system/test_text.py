import pytest

from embedkit._system.text import read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_text_as_editors_save_it(tmp_path, newline, mark, encoding):
    (tmp_path / "t").write_bytes(f"{mark}a = 'é'{newline}b{newline}".encode(encoding))
    assert read_text(tmp_path / "t") == "a = 'é'\nb\n"
