import re
import socket
import sys

from jobs import MPIEXEC, run_commands
from reference import ROOT

from embedkit.training import Trainer


def test_the_example_runs_under_torchrun_and_resumes_under_mpiexec(tmp_path):
    page = (ROOT / "docs/distributed.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(# file: train.py.*?)```", page, re.DOTALL)[1])
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(unused.getsockname()[1])]
    for command in [
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "train.py"],
        [*MPIEXEC, "-n", "3", sys.executable, "train.py"],
    ]:
        codes, output = run_commands([command], tmp_path)
        assert codes == [0], output[-3000:]
    assert Trainer.load(tmp_path / "run.safetensors").steps == 20
