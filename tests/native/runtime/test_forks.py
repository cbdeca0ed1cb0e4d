import pytest

# libc's fork is the harder case, since it runs none of Python's hooks.
FORKS = pytest.mark.parametrize("fork", [pytest.param("os.fork", marks=pytest.mark.slow), "ctypes.PyDLL(None).fork"])
SET_UP = """
    import ctypes, os, signal, sys, threading, time, warnings
    import numpy as np, embedkit as ek

    def in_child(fork, function):
        if fork() == 0:
            signal.alarm(60)
            print(function(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    def stuck_in(function):
        # Runs function(block) on another thread, and returns once that has called block.
        reached = threading.Event()
        block = lambda *_: (reached.set(), threading.Event().wait())
        threading.Thread(target=function, args=(block,), daemon=True).start()
        assert reached.wait(60)
        time.sleep(0.01)  # so that the thread is not waiting for the GIL, which libc's fork does not repair
"""


@FORKS
def test_a_cache_is_inherited_unless_it_was_in_use(python, fork):
    code = f"""{SET_UP}
    from embedkit.sharding import ShardedBackend, Worker, plan, stores

    shards, make = [], stores.CachedShard
    stores.CachedShard = lambda source: shards.append(make(source)) or shards[-1]
    table = ek.Table("t", np.arange(400_000, dtype=np.float32).reshape(-1, 4))
    backend = ShardedBackend(plan([table.spec], [Worker("w", "1MB", disk="1GB")]))
    engine = ek.Engine([ek.Feature("k", table)], backend=backend)
    look_up = lambda: (float(engine.lookup(ek.Batch.from_lists({{"k": [[7]]}}))[0, 0]), backend.hit_rates["t"])
    look_up()
    in_child({fork}, look_up)

    def hold_locks(block):
        lock, cache = shards[0].locked_cache.get()
        with lock, backend._lock.get():
            block()

    stuck_in(hold_locks)
    in_child({fork}, look_up)
    """
    assert python(code).splitlines() == ["(28.0, 0.5)", "(28.0, 0.0)"]


@FORKS
def test_a_model_file_can_be_mapped_while_a_lost_thread_was_mapping_one(python, fork):
    code = f"""{SET_UP}
    from embedkit._system import files
    ek.save(ek.Engine([ek.Feature("k", ek.Table("t", np.ones((5, 4), np.float32)))]), "model")
    real = files._Mapping

    def load(block):
        files._Mapping = lambda *args, **kwargs: block()
        ek.load("model", mmap=True)

    stuck_in(load)
    files._Mapping = real
    in_child({fork}, lambda: ek.load("model", mmap=True).width)
    """
    assert python(code) == "4"


PLUGIN = """
    import __main__, embedkit as ek
    __main__.during_import()
    @ek.hookimpl
    def embedkit_processors():
        return {"mine": lambda: "made"}
"""


def test_a_fork_waits_for_a_plugin_that_is_being_imported(install, python):
    install("slow", PLUGIN)
    code = f"""{SET_UP}
    importing, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)
    during_import = lambda: (importing.set(), forking.wait(), time.sleep(0.05))
    threading.Thread(target=ek.make_processor, args=("mine",)).start()
    importing.wait()
    in_child(os.fork, lambda: ek.make_processor("mine"))
    other = threading.Thread(target=lambda: print(ek.make_processor("mine")))
    other.start()
    """
    assert python(code).split() == ["made", "made"]


@FORKS
def test_a_child_does_without_a_plugin_whose_import_never_ends(install, python, fork):
    install("stuck", PLUGIN)
    code = f"""{SET_UP}
    sys.modules["embedkit.registry"].FORK_WAIT_SECONDS = 0.01

    def load(block):
        global during_import
        during_import = block
        ek.make_processor("mine")

    def use():
        with warnings.catch_warnings(record=True) as caught:
            return type(ek.make_processor("modulo", buckets=2)).__name__, str(caught[0].message)

    stuck_in(load)
    in_child({fork}, use)
    """
    printed = python(code)
    assert "Modulo" in printed and "stuck (stuck) was not loaded: the process forked" in printed


@FORKS
def test_a_child_may_start_a_pipeline_but_not_continue_one(python, fork):
    code = f"""{SET_UP}
    from embedkit.pipeline import Pipeline, record
    pipeline = Pipeline(range(9), record)
    loop = iter(pipeline)
    next(loop)
    time.sleep(0.1)  # so that the thread is not waiting for the GIL

    def use():
        try:
            return list(loop)
        except RuntimeError as error:
            return len(list(pipeline)), str(error)

    in_child({fork}, use)
    print(len(list(loop)))
    """
    child, parent = python(code).splitlines()
    assert child.startswith("(9, 'a loop over a Pipeline cannot go on in a forked child") and parent == "8"
