"""Starts ranks that talk to each other on loopback. Run as a script, it is one rank, and calls the named functions."""

import datetime
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]


class Job(NamedTuple):
    """What a function that runs on every rank is given."""

    group: object
    rank: int
    size: int
    folder: Path


def run_commands(commands, folder, timeout=200):
    """Their exit codes, and all that they printed."""
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    with open(folder / "output.txt", "w+") as output:
        options = {"cwd": folder, "env": os.environ | ENVIRONMENT | {"PYTHONPATH": paths}, "start_new_session": True}
        processes = [subprocess.Popen(command, stdout=output, stderr=output, **options) for command in commands]
        try:
            codes = [process.wait(timeout) for process in processes]
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        return codes, output.read()


def launch(transport, size, folder, functions):
    """Returns the exit codes, the output, and for each function that ended its {"error", "result"} on each rank."""
    for old in [*folder.glob("rank-*.json"), *folder.glob("store")]:
        old.unlink()
    script, names = [sys.executable, __file__, transport], [f"{f.__module__}.{f.__name__}" for f in functions]
    if transport == "mpi":
        commands = [[*MPIEXEC, "-n", str(size), *script, "-", "-", *names]]
    else:
        commands = [[*script, str(rank), str(size), *names] for rank in range(size)]
    codes, output = run_commands(commands, folder)
    outcomes = {}
    for path in sorted(folder.glob("rank-*.json")):
        for name, outcome in json.loads(path.read_text()).items():
            outcomes.setdefault(name, []).append(outcome)
    return codes, output, outcomes


def results_of(launched, function, size):
    _, output, outcomes = launched
    own = outcomes.get(function.__name__, [])
    assert not (errors := [outcome["error"] for outcome in own if outcome["error"]]), "\n".join(errors)
    assert len(own) == size, f"it did not end on every rank:\n{output[-3000:]}"
    return [outcome["result"] for outcome in own]


def join(transport, rank, size):
    if transport == "mpi":
        from mpi4py import MPI

        return Job(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, Path.cwd())
    import torch.distributed

    store, timeout = f"file://{Path.cwd()}/store", datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", store, timeout, int(size), int(rank))
    return Job(None, int(rank), int(size), Path.cwd())


def main(transport, rank, size, *names):
    import example_plugins

    from embedkit.plugins import registry

    registry.registry.plugins()
    registry.registry._plugins["examples"] = registry._offers(example_plugins)
    job, outcomes = join(transport, rank, size), {}
    for module, name in (name.split(".") for name in names):
        try:
            outcomes[name] = {"error": None, "result": getattr(importlib.import_module(module), name)(job)}
        except BaseException:  # pytest's own failures are not Exceptions
            outcomes[name] = {"error": traceback.format_exc(), "result": None}
        Path(f"rank-{job.rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name]["error"]:
            os._exit(1)  # the other ranks may be waiting for this one
    if transport == "mpi":
        assert "torch" not in sys.modules
    else:
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
