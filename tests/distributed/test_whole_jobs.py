import numpy as np
import pytest
import whole_jobs
from jobs import launch, results_of
from trainer_cases import assert_same_files

import embedkit as ek
from embedkit.tables.random_rows import random_rows
from embedkit.training import RowwiseAdagrad, Trainer


def test_a_table_larger_than_any_ranks_memory_is_created_trained_saved_and_resumed(tmp_path, capsys):
    nbytes = whole_jobs.large_table().nbytes
    for size, function in [(3, whole_jobs.create_large), (2, whole_jobs.resume_large)]:
        peaks = results_of(launch("mpi", size, tmp_path, [function]), function, size)
        with capsys.disabled():
            print(f"\n{function.__name__}: a table of {nbytes >> 20} MiB, peaks of {[p >> 20 for p in peaks]} MiB")
        assert max(peaks) < whole_jobs.MEMORY_CAP < nbytes
    ids = [*whole_jobs.LARGE_IDS, 1, whole_jobs.LARGE_ROWS - 2]
    rows = random_rows(0, "large", ids, 64, 0.01)
    alone = Trainer(ek.Engine([ek.Feature("id", ek.Table("rows", rows))]), RowwiseAdagrad(0.1))
    for _ in range(2):
        alone.step({"id": [0, 1, 2]}, rows[:3].copy())
    np.testing.assert_array_equal(ek.load(tmp_path / "large.model", verify=True).lookup({"id": ids}), rows)
    (tmp_path / "large.model").unlink()


@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_after_a_rank_is_killed_the_job_resumes_to_the_result_of_an_unbroken_one(transport, tmp_path):
    codes, _, outcomes = launch(transport, 2, tmp_path, [whole_jobs.unbroken, whole_jobs.killed])
    assert all(codes)
    if transport == "gloo":  # mpiexec ends the other ranks itself
        assert "RuntimeError" in outcomes["killed"][0]["error"]
    assert results_of(launch(transport, 2, tmp_path, [whole_jobs.resumed]), whole_jobs.resumed, 2) == [5, 5]
    assert_same_files(tmp_path / "broken.model", tmp_path / "unbroken.model")
