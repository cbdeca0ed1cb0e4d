"""Finish a two-tower model in NumPy: pooled vectors in, scores out.

Usage: python examples/two_tower.py checkpoint.safetensors pooled.npy scores.npy
"""

import sys

import numpy as np
from safetensors import safe_open

checkpoint, pooled, scores = sys.argv[1:]
with safe_open(checkpoint, "numpy") as tensors:
    user_weight, user_bias, item_weight, item_bias = map(
        tensors.get_tensor, ["u.weight", "u.bias", "i.weight", "i.bias"]
    )
user, item = np.hsplit(np.load(pooled), [user_weight.shape[1]])
np.save(scores, ((user @ user_weight.T + user_bias) * (item @ item_weight.T + item_bias)).sum(axis=1))
