"""Engines from live PyTorch and TorchRec modules. Neither is imported here."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import listing
from ..engine import Engine
from ..engine.feature import Feature
from ..plugins.protocols import Processor
from ..processors import PositionWeighted, Unweighted
from ..tables import formats
from ..tables.table import Table, TrainingHints, described
from .module_tree import class_name, dotted, embedding_modules, forward_class, refuse_hooks
from .state_dict import tensor_identity, tensor_values

_QUANTIZED_FORMATS = {"FP32": "float32", "FP16": "float16", "INT8": "int8", "INT4": "int4", "INT2": "int2"}
_NN, _QUANTIZED_NN = "torch.nn.modules.sparse.", "torch.ao.nn.quantized.modules.embedding_ops."
_COLLECTION = "torchrec.modules.embedding_modules.EmbeddingBagCollection"
_PROCESSED_COLLECTION = "torchrec.modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection"
_QUANTIZED_COLLECTION = "torchrec.quant.embedding_modules.EmbeddingBagCollection"
_QUANTIZED_PROCESSED_COLLECTION = "torchrec.quant.embedding_modules.FeatureProcessedEmbeddingBagCollection"
_SEQUENCES = "torchrec.modules.embedding_modules.EmbeddingCollection"
_QUANTIZED_SEQUENCES = "torchrec.quant.embedding_modules.EmbeddingCollection"
_POSITION_WEIGHTED = "torchrec.modules.feature_processor_.PositionWeightedModule"
# The options of a TorchRec table under which an id is not a row. Only quantized collections act on the last two.
_ID_MAPPINGS = ("pruning_indices_remapping",)  # as in TorchRec 0.8
_QUANTIZED_ID_MAPPINGS = (*_ID_MAPPINGS, "use_virtual_table", "num_embeddings_post_pruning")

Lengths = int | Mapping[str, int] | None


def _kind(module: Any) -> str:
    """The class whose `forward` the module runs, if nothing else changes its result."""
    refuse_hooks(module)
    if type(module).__module__.startswith("torch.jit."):
        raise TypeError("cannot import TorchScript; pass the original module, or use from_checkpoint on state_dict()")
    if "forward" in getattr(module, "__dict__", ()):
        raise ValueError(f"the forward method of this {type(module).__name__} has been replaced")
    return forward_class(module)


def _copied_table(weight: Any, name: str) -> Table:
    table = Table(name, tensor_values(weight, f"table {shown(name)}"))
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


def _refuse_id_mappings(configs: Iterable[Any], options: tuple[str, ...]) -> None:
    for config in configs:
        for option in options:
            if (value := getattr(config, option, None)) is not None and value is not False:  # it may be a tensor
                raise ValueError(
                    f"table {shown(config.name)} has {option}, whose mapping of ids embedkit cannot import"
                )


def _relaid_table(config: Any, rows: Any, row_alignment: int, name: str) -> Table:
    with blaming(f"table {config.name!r}"):
        data_type = require.choice(config.data_type.name, list(_QUANTIZED_FORMATS), "data_type")
        layout = formats.LAYOUTS[_QUANTIZED_FORMATS[data_type]]
        stored = tensor_values(rows, "its weight")
        data = formats.from_tbe(stored, layout, config.embedding_dim, row_alignment=row_alignment)
    return Table(name, data, layout.name)


def _training_hints(modules: list[Any]) -> TrainingHints:
    """How PyTorch would train the one weight that these modules share."""
    # An nn.Embedding reads its padding row, so only fixing the row keeps the gradient out. A bag's feature skips that
    # id, and then the row must stay free for any other module that trains it.
    paddings = {module.padding_idx for module in modules}
    fixed = paddings if len(paddings) == 1 else {m.padding_idx for m in modules if _kind(m) == _NN + "Embedding"}
    return TrainingHints(
        fixed_rows=tuple(sorted(map(int, fixed - {None}))),
        # Not `weight.requires_grad`, which is false under no_grad for a weight that a parametrization computes.
        frozen=not any(parameter.requires_grad for module in modules for parameter in module.parameters()),
        scales_by_frequency=any(module.scale_grad_by_freq for module in modules),
    )


class _Importer:
    """Makes the features of one model's embedding modules. `path` is always a module's dotted path."""

    def __init__(self, lengths: Lengths) -> None:
        self.lengths = lengths
        self.sequences: set[str] = set()
        # The owner is kept, so that no later tensor can get its address and pass for a tied one.
        self.tables: dict[Hashable, tuple[Table, object]] = {}
        self.readers: dict[Table, list[Any]] = {}  # the float modules that read each table

    def table(self, identity: Hashable, owner: object, build: Callable[[], Table]) -> Table:
        if identity not in self.tables:
            self.tables[identity] = build(), owner
        return self.tables[identity][0]

    def float_table(self, module: Any, name: str, *, tie: bool = True) -> Table:
        if module.max_norm is not None:
            raise ValueError(f"table {shown(name)} has max_norm, which rescales rows as it looks them up")
        weight = module.weight  # which a parametrization computes anew each time
        table = self.table(tensor_identity(weight) if tie else name, weight, partial(_copied_table, weight, name))
        self.readers.setdefault(table, []).append(module)
        return table

    def collection_tables(self, collection: Any, path: str) -> Iterator[tuple[Any, Table]]:
        """(config, table) in the order of the collection's output."""
        kind = _kind(collection)
        pooled = kind not in (_SEQUENCES, _QUANTIZED_SEQUENCES)
        configs = collection.embedding_bag_configs() if pooled else collection.embedding_configs()
        quantized = kind not in (_COLLECTION, _SEQUENCES)
        _refuse_id_mappings(configs, _QUANTIZED_ID_MAPPINGS if quantized else _ID_MAPPINGS)
        if not quantized:
            for config in configs:
                member = (collection.embedding_bags if pooled else collection.embeddings)[config.name]
                if _kind(member) != _NN + ("EmbeddingBag" if pooled else "Embedding") or (
                    pooled and (member.mode, member.padding_idx) != (config.pooling.name.lower(), None)
                ):
                    raise ValueError(f"the module of table {shown(config.name)} is no longer what its config describes")
                # A collection of bags by itself keeps a table for each config, since callers name them in astype.
                yield config, self.float_table(member, dotted(path, config.name), tie=bool(path) or not pooled)
            return
        if not collection.output_dtype().is_floating_point:
            raise ValueError(f"output_dtype is {collection.output_dtype()}, and embedkit returns floats")
        for group, kernel in zip(collection._key_to_tables.values(), collection._emb_modules, strict=True):
            for config, (rows, _) in zip(group, kernel.split_embedding_weights(split_scale_shifts=False), strict=True):
                build = partial(_relaid_table, config, rows, collection.row_alignment, dotted(path, config.name))
                yield config, self.table((id(collection), config.name), collection, build)

    def bags(self, collection: Any, path: str, processors: Any = None) -> Iterator[Feature]:
        if _kind(collection) not in (_COLLECTION, _QUANTIZED_COLLECTION, _QUANTIZED_PROCESSED_COLLECTION):
            raise TypeError(f"cannot import {_kind(collection)}")
        positions = {} if processors is None else _position_weights(processors)
        # These are the cases in which TorchRec discards the weights that a batch brings.
        resets = not collection.is_weighted() or (processors is not None and _kind(processors).endswith("Collection"))
        names = iter(collection._embedding_names)
        for config, table in self.collection_tables(collection, path):
            for key in config.feature_names:
                chain: list[Processor] = [Unweighted()] if resets else []
                if key in positions and collection.is_weighted():
                    weights = tensor_values(positions[key], f"the position weights of {shown(key)}")
                    chain = [PositionWeighted(weights, replace=True)]
                pooling = config.pooling.name.lower()
                yield Feature(dotted(path, next(names)), table, key=key, pooling=pooling, processors=chain)

    def sequence(self, name: str, table: Table, key: str) -> Feature:
        length = self.lengths.get(name) if isinstance(self.lengths, Mapping) else self.lengths
        if length is None:
            raise ValueError(
                f"{shown(name)} is a sequence, so give the most ids that it holds: "
                f"length=20, or length={{{shown(name)}: 20}}"
            )
        self.sequences.add(name)
        return Feature(name, table, key=key, pooling=None, length=length, processors=[Unweighted()])

    def collection_sequences(self, collection: Any, path: str) -> Iterator[Feature]:
        tables = {config.name: table for config, table in self.collection_tables(collection, path)}
        for config, names in zip(collection.embedding_configs(), collection.embedding_names_by_table(), strict=True):
            for key, name in zip(config.feature_names, names, strict=True):
                yield self.sequence(dotted(path, name), tables[config.name], key)

    def plain(self, module: Any, kind: str, name: str, alone: bool) -> Feature:
        if kind.startswith(_NN):
            table = self.float_table(module, name)
        else:
            table = self.table(id(module), module, partial(_quantized_table, module, name))
        if kind == _NN + "EmbeddingBag":
            return Feature(name, table, pooling=module.mode, padding_id=module.padding_idx)
        has_length = name in self.lengths if isinstance(self.lengths, Mapping) else alone and self.lengths is not None
        if has_length and kind.endswith("Embedding"):
            return self.sequence(name, table, name)
        # An Embedding returns the stored row for padding_idx too, and a quantized bag sums whatever its mode.
        return Feature(name, table)

    def features(self, module: Any, path: str, name: str) -> Iterable[Feature]:
        kind = _kind(module)
        if kind in (
            _NN + "Embedding",
            _NN + "EmbeddingBag",
            _QUANTIZED_NN + "Embedding",
            _QUANTIZED_NN + "EmbeddingBag",
        ):
            return [self.plain(module, kind, path or name, alone=not path)]
        if kind in (_COLLECTION, _QUANTIZED_COLLECTION):
            return self.bags(module, path)
        if kind == _PROCESSED_COLLECTION:
            return self.bags(module._embedding_bag_collection, path, module._feature_processors)
        if kind == _QUANTIZED_PROCESSED_COLLECTION:
            return self.bags(module, path, module.feature_processor)
        if kind in (_SEQUENCES, _QUANTIZED_SEQUENCES):
            return self.collection_sequences(module, path)
        advice = f"; leave it out with skip=[{shown(path)}]" if path else ""
        raise TypeError(f"cannot import {kind}, whose forward embedkit cannot reproduce{advice}")

    def check_lengths_were_used(self, names: list[str]) -> None:
        if isinstance(self.lengths, Mapping):
            for name in self.lengths:
                if name not in self.sequences:
                    fault = "is pooled" if name in names else f"is not among the features, {listing(names, near=name)}"
                    raise ValueError(f"length names {shown(name)}, which {fault}")
        elif self.lengths is not None and not self.sequences:
            raise ValueError(
                "there is no EmbeddingCollection for length to apply to; "
                "to make sequences of a model's nn.Embedding modules, name them: length={path: 20}"
            )


def from_torch(
    module: Any, *, name: str = "embedding", length: Lengths = None, skip: Iterable[str] = (), **engine_options: Any
) -> Engine:
    """An engine with a copy of a PyTorch model's embedding tables, which gives its embedding modules' values.

    It finds `nn.Embedding` and `nn.EmbeddingBag`, and TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`,
    float or quantized. Features are named by their dotted paths, and tied weights become one table. Dense layers,
    and whatever the model's own `forward` does to the ids, are not imported. A `Trainer` leaves padding rows and
    frozen weights as they are, as PyTorch would.

    Args:
        module: A whole model or one embedding module, perhaps inside `torch.compile`, `DataParallel` or
            `DistributedDataParallel`.
        name: The feature's name, if `module` is itself an `nn.Embedding` or an `nn.EmbeddingBag`.
        length: The most ids in a sequence. One number is for every feature of an `EmbeddingCollection`, or for a
            lone `nn.Embedding`. `{feature: length}` may also make a sequence of any `nn.Embedding` in a model.
        skip: The dotted paths of modules or tensors to leave out.
        **engine_options: Passed to `Engine`.

    Returns:
        An engine with the features in the order in which the model defines them.

    Raises:
        TypeError: The model has no embedding module, or one of a kind that cannot be imported.
        ValueError: A module has an option that cannot be imported, or a sequence has no length.

    Example:
        >>> from torch import nn
        >>> model = nn.ModuleDict({"user": nn.Embedding(9, 4), "seen": nn.Embedding(20, 4), "top": nn.Linear(16, 1)})
        >>> dict(ek.interop.from_torch(model, length={"seen": 3}).columns)
        {'user': slice(0, 4, None), 'seen': slice(4, 16, None)}
    """
    if not hasattr(module, "named_modules"):
        advice = "; for a state dict or a file, use from_checkpoint" if isinstance(module, Mapping | str) else ""
        raise TypeError(f"cannot import {class_name(type(module))}, which is not a PyTorch module{advice}")
    importer, features = _Importer(length), list[Feature]()
    for path, found in embedding_modules(module, {skip} if isinstance(skip, str) else set(skip)):
        with blaming(f"module {path!r}") if path else nullcontext():
            features += importer.features(found, path, name)
    if not features:
        raise TypeError(
            f"cannot import {class_name(type(module))}: it has no nn.Embedding, nn.EmbeddingBag or TorchRec collection"
        )
    importer.check_lengths_were_used([feature.name for feature in features])
    for table, modules in importer.readers.items():
        described(table, hints=_training_hints(modules))
    return Engine(features, **engine_options)
