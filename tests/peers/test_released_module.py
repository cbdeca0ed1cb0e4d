import json
import pickle

import numpy as np
import pytest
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


@pytest.mark.parametrize("kind", ["fused", "unfused"])
def test_the_state_dicts_and_modules_of_the_next_release_resume_to_its_bits(kind):
    """Each has a `Vocabulary`, a `Remap` and learned weights. `expected` is the lookup after one more step."""
    stored = (ROOT / "tests/data/d16679a/torch_modules.pickle").read_bytes()
    (module, _, _), (reloaded, state, expected) = (pickle.loads(stored)[kind] for _ in range(2))
    for its, steps in ((reloaded, 2), (reloaded, 1), (module, 1)):
        if its is reloaded:
            its.load_state_dict(state)
        for _ in range(steps):
            with torch.enable_grad():
                its(request := {"a": ["p", "p"], "b": ["x", "y"]}).square().sum().backward()
            torch.optim.SGD(its.parameters(), 1).step()
        assert np.array_equal(its.engine.lookup(request), expected) == (steps == 1)
