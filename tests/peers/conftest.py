"""These tests need PyTorch, FBGEMM and TorchRec: run `tox -e peers`."""

import sys
from importlib.util import find_spec

from reference import ROOT

collect_ignore_glob = [] if find_spec("torchrec") else ["test_*.py"]
sys.path.append(str(ROOT))  # for benchmarks.peers; last, so that the installed embedkit wins
