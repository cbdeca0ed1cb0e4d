"""These tests start real processes, and need PyTorch, MPICH and mpi4py: run `tox -e peers`."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("torch") and find_spec("mpi4py") else ["test_*.py"]
