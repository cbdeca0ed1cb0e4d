import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from embedkit._native.runtime import threads
from embedkit._native.runtime.quota import cpu_quota

SET_UP = """
    import os, numpy as np, embedkit as ek
    from embedkit._native.runtime.threads import default_threads
    table, ids = np.arange(6400, dtype=np.float32).reshape(100, 64), np.arange(200_000).reshape(-1, 10) % 100
"""
needs_threads = pytest.mark.skipif(
    not threads.openmp or min(os.cpu_count(), cpu_quota() or 2) < 2, reason="needs OpenMP and two CPUs"
)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/not/mounted", {"cpu.max": "300000 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "250000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpuacct,cpu:/x", {"cpu,cpuacct/x/cpu.cfs_quota_us": "9", "cpu,cpuacct/x/cpu.cfs_period_us": "10"}, 1),
        ("3:cpuset:/", {"cpuset/cpu.max": "1 1"}, None),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("nonsense", {"cpu.max": ""}, None),
    ],
)
def test_container_quota(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(str(tmp_path), str(tmp_path / "membership")) == expected


@needs_threads
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
@pytest.mark.parametrize(
    ("limit", "environment", "starts_threads"),
    [
        ("pass", {}, True),
        ("pass", {"OMP_NUM_THREADS": "1"}, False),
        ("os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])", {}, False),
        ("import threadpoolctl; threadpoolctl.threadpool_limits(1, 'openmp')", {}, False),
    ],
)
def test_the_default_respects(python, limit, environment, starts_threads):
    code = f"""{SET_UP}
    {limit}
    before = len(os.listdir("/proc/self/task"))
    ek.embedding_bag(table, ids, None)
    print(len(os.listdir("/proc/self/task")) > before)
    """
    assert python(code, **environment) == str(starts_threads)


@needs_threads
def test_the_default_respects_the_quota(python):
    code = f"""
    import builtins, io
    real = builtins.open
    def fake(path, *args, **kwargs):
        return io.StringIO("50000 100000") if str(path).endswith("cpu.max") else real(path, *args, **kwargs)
    builtins.open = fake
    {SET_UP}
    print(default_threads())
    """
    assert python(code) == "1"


@pytest.mark.parametrize("torch", ["absent", "before", "after"])
def test_a_forked_child_repeats_a_threaded_lookup(python, torch):
    if torch != "absent" and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    use_torch = "import torch; torch.ones(2000, 2000).exp().sum()"
    code = f"""
    {use_torch if torch == "before" else ""}
    {SET_UP}
    {use_torch if torch == "after" else ""}
    import signal
    expected = ek.embedding_bag(table, ids, None, threads=2)
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if (ek.embedding_bag(table, ids, None, threads=2) == expected).all() else 1)
    print(os.wait()[1], (ek.embedding_bag(table, ids, None, threads=2) == expected).all())
    """
    assert python(code) == "0 True"


@needs_threads
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_no_more_threads_start_than_there_are_cpus(python):
    code = f"""{SET_UP}
    import resource
    ids = np.tile(ids, (10, 1))  # enough work for hundreds of threads
    expected = ek.embedding_bag(table, ids, None, threads=1)
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30 + os.cpu_count() * 2**27,) * 2)
    before = len(os.listdir("/proc/self/task"))
    same = (ek.embedding_bag(table, ids, None, threads=1000) == expected).all()
    print(same, 0 < len(os.listdir("/proc/self/task")) - before < len(os.sched_getaffinity(0)))
    """
    assert python(code) == "True True"


@pytest.fixture
def old_libgomp(tmp_path):
    """A copy of the libgomp in use that has lost what OpenMP 5 added, as in PyTorch 2.6's."""
    maps = Path("/proc/self/maps")
    found = re.search(r"/\S*/libgomp\S*", maps.read_text()) if maps.exists() else None
    if not found:
        pytest.skip("needs GNU OpenMP")
    library = Path(found[0]).read_bytes().replace(b"OMP_5.", b"OMP_X.").replace(b"omp_pause_", b"omp_XXXXX_")
    (tmp_path / "old_libgomp.so").write_bytes(library)
    return tmp_path / "old_libgomp.so"


@needs_threads
@pytest.mark.parametrize("runtime", ["current", "old"])
def test_children_and_grandchildren_of_any_fork_repeat_a_threaded_lookup(python, request, runtime):
    old = request.getfixturevalue("old_libgomp") if runtime == "old" else None
    code = f"""
    import ctypes, signal
    {f"ctypes.CDLL({str(old)!r}, ctypes.RTLD_GLOBAL)" if old else ""}
    {SET_UP}
    expected = ek.embedding_bag(table, ids, None, threads=2)

    def works(fork, generations):
        if generations and fork() == 0:
            signal.alarm(60)
            same = (ek.embedding_bag(table, ids, None, threads=2) == expected).all()
            os._exit(0 if same and (default_threads() > 1) == {not old} and works(fork, generations - 1) else 1)
        return not generations or os.wait()[1] == 0

    print(works(os.fork, 2), works(ctypes.PyDLL(None).fork, 2), default_threads())
    """
    assert python(code, OMP_NUM_THREADS="2") == "True True 2"


@needs_threads
@pytest.mark.parametrize("limit", [1, 2])
def test_every_child_keeps_the_thread_limit(python, limit):
    code = f"""{SET_UP}
    import threadpoolctl
    threadpoolctl.threadpool_limits({limit}, "openmp")
    for _ in range(3):  # LLVM's runtime reports a failure when it is paused twice in a row
        if os.fork() == 0:
            os._exit(default_threads())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code, OMP_NUM_THREADS="2").split() == [str(limit)] * 3


LONG_CALLS = {  # each would take many seconds, from arrays that repeat a few values
    "prepack": "ek.prepack(np.broadcast_to(row, (2_000_000, 256)), 'int2', optimize=True, threads=threads)",
    "lookup": "ek.embedding_bag(np.ones((1, 2**14), 'f4'), np.zeros((4000, 4000), 'i4'), None, threads=threads)",
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("call", LONG_CALLS)
def test_a_signal_is_handled_while_a_long_call_still_has_work_left(python, call, threads):
    code = f"""
    import signal, numpy as np, embedkit as ek
    row, threads, ticks = np.random.default_rng(0).random(256, np.float32), {threads}, []

    def tick(number, frame):
        ticks.append(number)
        if len(ticks) == 3:  # signals that arrive during one native call are handled as one
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.05)
    try:
        {LONG_CALLS[call]}
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(ek.embedding_bag(row[None], [[0]], None, threads=threads).tolist() == [row.tolist()])
    """
    assert python(code) == "True"
