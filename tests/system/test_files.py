import os
import stat

import pytest

from embedkit._system.files import replacing

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file of another owner")


def replaced(path):
    path.write_bytes(b"old")
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    with replacing(path) as file:
        file.write(b"new")
    status = path.stat()
    return path.read_bytes(), status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def test_a_replaced_file_keeps_its_owner_group_and_mode(tmp_path):
    assert replaced(tmp_path / "model") == (b"new", 1234, 5678, 0o640)


def test_the_group_is_kept_where_the_owner_cannot_be(tmp_path, monkeypatch):
    def as_a_member_of_the_group(descriptor, owner, group):
        if owner != -1:
            raise PermissionError
        fchown(descriptor, owner, group)

    fchown = os.fchown
    monkeypatch.setattr(os, "fchown", as_a_member_of_the_group)
    assert replaced(tmp_path / "model") == (b"new", 0, 5678, 0o640)


def test_a_file_system_that_refuses_fchmod_still_saves_and_keeps_a_file_private(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "fchmod", refuse)
    monkeypatch.setattr(os, "fchown", refuse)
    contents, _, _, mode = replaced(tmp_path / "model")
    assert contents == b"new" and not mode & ~0o640
