import json
import pickle

import numpy as np
import torch
from models import TRAINING_REQUEST
from reference import ROOT

RELEASE = ROOT / "tests/data/c06c524"


def test_a_pickled_module_resumes_as_the_release_would():
    module = pickle.loads((RELEASE / "torch_module.pickle").read_bytes())
    with torch.enable_grad():
        ((module(TRAINING_REQUEST) - 1).square() / 2).sum().backward()
    expected = json.loads((RELEASE / "trained.json").read_text())
    np.testing.assert_allclose(module.engine.lookup(TRAINING_REQUEST), expected, rtol=2e-6)
