import os
import runpy

import numpy as np
import pytest
import torch
import torchrec
from reference import ROOT
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import embedkit as ek

ratings = runpy.run_path(str(ROOT / "examples/ratings.py"))


@pytest.mark.parametrize("source", ["synthetic", "RATINGS"])
@pytest.mark.parametrize("weighted", [False, True])
def test_position_weighted_histories_equal_torchrec(rng, source, weighted):
    if source == "RATINGS" and not os.environ.get(source):
        pytest.skip("set RATINGS to MovieLens' ratings.csv")
    rows = ratings["read_ratings"](os.environ[source]) if source == "RATINGS" else ratings["synthetic_ratings"](200)
    rows = np.sort(rows, order=["user", "time"])
    items, dense = np.unique(rows["item"], return_inverse=True)
    lengths = np.unique(rows["user"], return_counts=True)[1]
    recent = [history[-50:] for history in np.split(dense, np.cumsum(lengths)[:-1])]

    config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=len(items), embedding_dim=32, feature_names=["h"])
    collection = torchrec.EmbeddingBagCollection([config], is_weighted=True)
    processor = PositionWeightedModuleCollection({"h": 50})
    table, weights = collection.embedding_bags["t"].weight, processor.position_weights["h"]
    table.data.copy_(torch.tensor(rng.standard_normal(table.shape)))
    weights.data.copy_(torch.tensor(rng.random(50)))
    values = torch.tensor(np.concatenate(recent))
    scores = torch.rand(len(values)) if weighted else None
    features = torchrec.KeyedJaggedTensor(["h"], values, scores, torch.tensor(list(map(len, recent))))
    theirs = FeatureProcessedEmbeddingBagCollection(collection, processor)(features).values().detach()

    p = ek.processors
    chain = [p.Truncate(50, keep="last"), p.Remap(items), p.PositionWeighted(weights, replace=True)]
    engine = ek.Engine([ek.Feature("h", ek.Table("t", table), processors=chain)])
    batch = ek.Batch.from_lengths(["h"], rows["item"], lengths, rows["rating"] if weighted else None)
    np.testing.assert_allclose(engine.lookup(batch), theirs, atol=1e-5)
