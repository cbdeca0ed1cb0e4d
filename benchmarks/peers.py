"""PyTorch, FBGEMM and TorchRec, set up to do their best on the same rows."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

torch.set_num_threads(1)
torch.set_grad_enabled(False)
TBE_TYPES = {"float32": SparseType.FP32, "float16": SparseType.FP16, "int8": SparseType.INT8, "int4": SparseType.INT4,
             "int2": SparseType.INT2}  # fmt: skip
QUANTIZED_OPS = {
    "int8": torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
    "int4": torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
    "int2": torch.ops.quantized.embedding_bag_2bit_rowwise_offsets,
}


def tensor(array):
    if array is None:
        return None
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def nearest_format(table):
    """No peer has int8_compact, so they get the same values in int8."""
    return table.astype("int8") if table.format == "int8_compact" else table


def tbe_rows(table):
    """The table's bytes in TBE's layout: a float16 scale and bias, then the codes."""
    data = table.data.view(np.uint8)
    if not table.format.startswith("int"):
        return data
    size, dtype = (8, np.float32) if table.format == "int8" else (4, np.float16)
    head = np.ascontiguousarray(data[:, -size:]).view(dtype).astype(np.float16)
    return np.hstack([head.view(np.uint8), data[:, :-size]])


def fill_tbe(module, tables):
    for (rows, _), table in zip(module.split_embedding_weights(split_scale_shifts=False), tables, strict=True):
        packed = tbe_rows(table)
        rows[:, : packed.shape[1]] = tensor(packed)


def tbe(tables, pooling="sum"):
    """FBGEMM's table-batched lookup, with its bounds checks off. Call it with (ids, offsets, weights)."""
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [(t.name, t.rows, t.dim, TBE_TYPES[t.format], EmbeddingLocation.HOST) for t in tables],
        device="cpu",
        pooling_mode=PoolingMode[pooling.upper()],
        output_dtype=SparseType.FP32,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    module.initialize_weights()
    fill_tbe(module, tables)
    return module.forward


def torch_bag(table, pooling="sum"):
    """PyTorch's one-table lookup, reading embedkit's own aligned memory; None where it has none."""
    rows = tensor(table.data)
    if table.format in QUANTIZED_OPS:
        operator = QUANTIZED_OPS[table.format]
        if pooling != "sum":
            return None
        return lambda ids, offsets, weights=None: operator(rows, ids, offsets, False, 0, False, weights, None, True)
    return lambda ids, offsets, weights=None: F.embedding_bag(
        ids,
        rows,
        offsets,
        mode=pooling,
        include_last_offset=True,
        per_sample_weights=None if weights is None else weights.to(rows.dtype),
    )


def torchrec_collection(tables, position_weights=None):
    """TorchRec's quantized collection over int8 tables. Call it with (keys, ids, offsets)."""
    from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.quant import embedding_modules as quant

    configs = [
        EmbeddingBagConfig(name=t.name, num_embeddings=t.rows, embedding_dim=t.dim, feature_names=[f"f{i}"],
                           data_type=DataType.INT8)
        for i, t in enumerate(tables)
    ]  # fmt: skip
    options = {"device": torch.device("cpu"), "output_dtype": torch.float32}
    if position_weights is None:
        module = quant.EmbeddingBagCollection(configs, is_weighted=False, **options)
    else:
        processor = PositionWeightedModuleCollection({key: len(weights) for key, weights in position_weights.items()})
        for key, weights in position_weights.items():
            processor.position_weights[key].copy_(tensor(weights))
        module = quant.FeatureProcessedEmbeddingBagCollection(configs, True, feature_processor=processor, **options)
    (kernel,) = module._emb_modules
    kernel.bounds_check_mode = kernel.bounds_check_mode_int = BoundsCheckMode.NONE.value
    fill_tbe(kernel, tables)
    return lambda keys, ids, offsets: module(KeyedJaggedTensor(keys, ids, offsets=offsets)).values()


def calls(function, requests, *before):
    return [functools.partial(function, *before, *map(tensor, request)) for request in requests]


def agree(contenders):
    """Check every contender's first result. TBE's float16 scales and 16-bit outputs set the tolerance."""
    expected = np.array(contenders["embedkit"][0](), np.float32)
    for name, its_calls in contenders.items():
        result = its_calls[0]()
        result = result.float().numpy() if isinstance(result, torch.Tensor) else result.astype(np.float32)
        np.testing.assert_allclose(result, expected, rtol=0, atol=0.02 * np.abs(expected).max(), err_msg=name)
    return contenders


def training_tbe(tables, optimizer, lr):
    """FBGEMM's trainable tables, with bounds checks off. Its backward pass makes the step."""
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    kinds = {"SGD": "EXACT_SGD", "Adagrad": "EXACT_ADAGRAD", "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD"}
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for table in tables],
        optimizer=EmbOptimType[kinds[optimizer]],
        learning_rate=lr,
        eps=1e-8,
        bounds_check_mode=BoundsCheckMode.NONE,
        device="cpu",
    )
    for weights, table in zip(module.split_embedding_weights(), tables, strict=True):
        weights.detach().copy_(tensor(table.data))

    def step(grad, ids, offsets, weights=None):
        with torch.enable_grad():
            module(ids, offsets, weights).backward(grad)

    return step, module.split_embedding_weights()


def sparse_adam(tables, lr):
    """PyTorch's sparse gradients and `SparseAdam`, called as `training_tbe` is."""
    weights = [torch.nn.Parameter(tensor(table.data).clone()) for table in tables]
    optimizer = torch.optim.SparseAdam(weights, lr)

    def step(grad, ids, offsets, per_id=None):
        pooled, size = [], len(grad)
        with torch.enable_grad():
            for index, table in enumerate(weights):
                starts = offsets[index * size : (index + 1) * size + 1]
                span = slice(starts[0], starts[-1])
                options = {
                    "mode": "sum",
                    "sparse": True,
                    "per_sample_weights": None if per_id is None else per_id[span],
                }
                pooled.append(F.embedding_bag(ids[span], table, starts[:-1] - starts[0], **options))
            optimizer.zero_grad()
            torch.cat(pooled, dim=1).backward(grad)
        optimizer.step()

    return step, weights


def training_peer(tables, optimizer, lr):
    """The fastest peer that has this optimizer: (its name, a function that steps, its tables)."""
    return (
        ("PyTorch", *sparse_adam(tables, lr))
        if optimizer == "Adam"
        else ("FBGEMM", *training_tbe(tables, optimizer, lr))
    )
