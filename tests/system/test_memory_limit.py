import pytest

from embedkit._native.runtime.quota import memory_limit


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "500"}, 500),
        ("0::/a/b", {"a/b/memory.max": "max"}, None),
        ("0::/slurm/job 7/step", {"slurm/job 7/memory.max": "300", "slurm/job 7/step/memory.max": "max"}, 300),
        ("0::/a/b", {"a/memory.max": "900", "a/b/memory.high": "400", "c/memory.max": "1"}, 400),
        ("4:memory:/x/y\n3:cpu:/z", {"memory/x/memory.limit_in_bytes": "7", "memory/z/memory.limit_in_bytes": "1"}, 7),
        ("4:memory:/not/mounted", {"memory/memory.limit_in_bytes": "8"}, 8),
        ("nonsense", {"memory.max": ""}, None),
    ],
)
def test_the_tightest_limit_on_the_way_to_our_cgroup(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(str(tmp_path), str(tmp_path / "membership")) == expected
