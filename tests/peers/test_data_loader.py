import numpy as np
import torch

import embedkit as ek


def test_forked_data_loader_workers_after_both_libraries_used_threads(rng):
    engine = ek.Engine([ek.Feature("f", ek.Table("t", rng.random((100, 64))))], threads=2)
    batches = [ek.Batch(["f"], rng.integers(0, 100, (5000, 20)), None) for _ in range(4)]
    expected = [engine.lookup(batch) for batch in batches]
    torch.set_num_threads(2)
    torch.ones(2000, 2000).exp().sum()
    loader = torch.utils.data.DataLoader(
        batches, batch_size=None, collate_fn=engine.lookup, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    np.testing.assert_array_equal(list(loader), expected)
