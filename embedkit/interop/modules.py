"""Engines from live PyTorch and TorchRec modules. Neither is imported here."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import formats
from .._checks import coerce, require
from .._checks.errors import blaming
from ..engine import Engine
from ..feature import Feature
from ..processors import PositionWeighted, Unweighted
from ..protocols import Processor
from ..table import Table

_QUANTIZED_FORMATS = {"FP32": "float32", "FP16": "float16", "INT8": "int8", "INT4": "int4", "INT2": "int2"}
_NN, _QUANTIZED_NN = "torch.nn.modules.sparse.", "torch.ao.nn.quantized.modules.embedding_ops."
_COLLECTION = "torchrec.modules.embedding_modules.EmbeddingBagCollection"
_PROCESSED_COLLECTION = "torchrec.modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection"
_QUANTIZED_COLLECTION = "torchrec.quant.embedding_modules.EmbeddingBagCollection"
_QUANTIZED_PROCESSED_COLLECTION = "torchrec.quant.embedding_modules.FeatureProcessedEmbeddingBagCollection"
_POSITION_WEIGHTED = "torchrec.modules.feature_processor_.PositionWeightedModule"


def _kind(module: Any) -> str:
    """The class whose `forward` the module runs: a subclass with its own may compute anything."""
    if getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None):
        raise ValueError(f"{type(module).__name__} has forward hooks, which embedkit cannot run")
    if "forward" in getattr(module, "__dict__", ()):
        raise ValueError(f"the forward method of this {type(module).__name__} has been replaced")
    owner = next((cls for cls in type(module).__mro__ if "forward" in vars(cls)), type(module))
    return f"{owner.__module__}.{owner.__qualname__}"


def _values(tensor: Any, what: str) -> Any:
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, and has no values")
    return coerce.array(tensor.detach().cpu(), what)


def _float_table(module: Any, name: str) -> Table:
    if module.max_norm is not None:
        raise ValueError(f"table {name!r} has max_norm, which rescales rows as it looks them up")
    table = Table(name, _values(module.weight, f"table {name!r}"))
    return table.astype(table.format)  # a copy: the module may go on training


def _quantized_table(module: Any, name: str) -> Table:
    if getattr(module, "pruned_weights", False):
        raise ValueError("pruned_weights keeps its mapping outside the module; use processors.Remap")
    weight = module.weight()
    layout = formats.LAYOUTS["int4" if "4x2" in str(weight.dtype) else "int8"]
    scales, zero_points = weight.q_per_channel_scales().numpy(), weight.q_per_channel_zero_points().numpy()
    codes = weight.int_repr().numpy().reshape(len(scales), layout.code_bytes(weight.shape[1]))
    with np.errstate(invalid="ignore"):
        biases = -scales.astype(np.float64) * zero_points
    return Table(name, formats.join_rows(codes, scales, biases, layout), layout.name)


def _position_weights(processors: Any) -> dict[str, Any]:
    if _kind(processors) == _POSITION_WEIGHTED + "Collection":
        modules, weights = [processors], dict(processors.position_weights)
    else:
        members = getattr(processors, "_feature_processors", processors)
        modules = list(members.values()) if hasattr(members, "values") else [members]
        for module in modules:
            if _kind(module) != _POSITION_WEIGHTED or modules == [members]:
                raise ValueError(f"the feature processor {type(module).__name__} has no counterpart in embedkit")
        weights = {key: module.position_weight for key, module in members.items()}
    if any(getattr(module, "_pre_processed", False) for module in modules):
        raise ValueError("pre_process_input made the position weights read positions from the batch's weights")
    return weights


def _collection_tables(collection: Any) -> Iterator[tuple[Any, Table]]:
    """(config, table) in the order of the collection's output."""
    if _kind(collection) == _COLLECTION:
        for config in collection.embedding_bag_configs():
            bag = collection.embedding_bags[config.name]
            if _kind(bag) != _NN + "EmbeddingBag" or (bag.mode, bag.padding_idx) != (config.pooling.name.lower(), None):
                raise ValueError(f"the module of table {config.name!r} is no longer what its config describes")
            yield config, _float_table(bag, config.name)
        return
    if not collection.output_dtype().is_floating_point:
        raise ValueError(f"output_dtype is {collection.output_dtype()}, and embedkit returns floats")
    for configs, kernel in zip(collection._key_to_tables.values(), collection._emb_modules, strict=True):
        for config in configs:
            for option in ("use_virtual_table", "num_embeddings_post_pruning"):
                if getattr(config, option, None):
                    raise ValueError(f"table {config.name!r} has {option}, whose mapping of ids embedkit cannot import")
        for config, (rows, _) in zip(configs, kernel.split_embedding_weights(split_scale_shifts=False), strict=True):
            with blaming(f"table {config.name!r}"):
                data_type = require.choice(config.data_type.name, list(_QUANTIZED_FORMATS), "data_type")
                layout = formats.LAYOUTS[_QUANTIZED_FORMATS[data_type]]
                data = formats.from_tbe(
                    _values(rows, "its weight"), layout, config.embedding_dim, row_alignment=collection.row_alignment
                )
            yield config, Table(config.name, data, layout.name)


def _collection_features(collection: Any, processors: Any = None) -> list[Feature]:
    if _kind(collection) not in (_COLLECTION, _QUANTIZED_COLLECTION, _QUANTIZED_PROCESSED_COLLECTION):
        raise TypeError(f"cannot import {_kind(collection)}")
    positions = {} if processors is None else _position_weights(processors)
    # These are the cases in which TorchRec discards the weights that a batch brings.
    resets = not collection.is_weighted() or (processors is not None and _kind(processors).endswith("Collection"))
    names = iter(collection._embedding_names)
    features = []
    for config, table in _collection_tables(collection):
        for key in config.feature_names:
            chain: list[Processor] = [Unweighted()] if resets else []
            if key in positions and collection.is_weighted():
                chain = [PositionWeighted(_values(positions[key], f"the position weights of {key!r}"), replace=True)]
            features.append(Feature(next(names), table, key=key, pooling=config.pooling.name.lower(), processors=chain))
    return features


def _features(module: Any, name: str) -> list[Feature]:
    kind = _kind(module)
    if kind == _NN + "Embedding":  # it returns the stored row for padding_idx too
        return [Feature(name, _float_table(module, name))]
    if kind == _NN + "EmbeddingBag":
        return [Feature(name, _float_table(module, name), pooling=module.mode, padding_id=module.padding_idx)]
    if kind in (_QUANTIZED_NN + "Embedding", _QUANTIZED_NN + "EmbeddingBag"):  # it sums, whatever its mode
        return [Feature(name, _quantized_table(module, name))]
    if kind in (_COLLECTION, _QUANTIZED_COLLECTION):
        return _collection_features(module)
    if kind == _PROCESSED_COLLECTION:
        return _collection_features(module._embedding_bag_collection, module._feature_processors)
    if kind == _QUANTIZED_PROCESSED_COLLECTION:
        return _collection_features(module, module.feature_processor)
    raise TypeError(
        f"cannot import {kind}; pass an nn.Embedding, an nn.EmbeddingBag or a TorchRec EmbeddingBagCollection"
    )


def from_torch(module: Any, *, name: str = "embedding", **engine_options: Any) -> Engine:
    """An engine with a copy of the module's tables, and the module's output names and values.

    It takes `nn.Embedding` and `nn.EmbeddingBag`, float or quantized, whose one feature is called
    `name`; and TorchRec's `EmbeddingBagCollection`, plain, position-weighted or quantized.
    """
    return Engine(_features(module, name), **engine_options)
