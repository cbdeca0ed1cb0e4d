"""Each group of processes starts once, and runs all the cases."""

import backend_cases
import pytest
import torch_cases
import trainer_cases
from jobs import launch, results_of

CASES = [*backend_cases.CASES, *trainer_cases.CASES]


@pytest.fixture(
    scope="module", params=[(t, size) for t in ("mpi", "gloo") for size in (1, 2, 3)], ids="{0[0]}-{0[1]}".format
)
def group(request, tmp_path_factory):
    transport, size = request.param
    return size, launch(transport, size, tmp_path_factory.mktemp("job"), CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_every_rank(group, case):
    size, launched = group
    results_of(launched, case, size)


def test_every_rank_ends_cleanly(group):
    codes, output, _ = group[1]
    assert not any(codes), output[-3000:]


def test_to_torch_inside_distributed_data_parallel(tmp_path):
    launched = launch("gloo", 2, tmp_path, torch_cases.CASES)
    for case in torch_cases.CASES:
        results_of(launched, case, 2)
