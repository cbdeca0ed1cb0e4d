"""Finds the embedding modules in a PyTorch model, including those that cannot be imported."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import suggestion

# Wrappers that compute what the module inside does, and the attribute that holds it.
_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.optim.swa_utils.AveragedModel": "module",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.CheckpointWrapper": "_checkpoint_wrapped_module",
    "torchrec.distributed.model_parallel.DistributedModelParallel": "_dmp_wrapped_module",
}
# The libraries' classes that hold tables, change the ids or weights on the way to them, or spread them over ranks.
_LOOKUP_CLASS = re.compile(
    r"torch\.(nn\.modules\.sparse|ao\.nn\..*)\.Embedding(Bag)?$"
    r"|torch\.distributed\.fsdp\..*\.FullyShardedDataParallel$"
    r"|(torchrec|fbgemm_gpu)\.(.*\.)?"
    r"(?!EmbeddingTower|Permute)\w*(Embedding|ManagedCollision|FeatureProcessor|PositionWeighted|ITEP)\w*$"
)
_SAYS_EMBEDDING = re.compile(r"(?<![a-zA-Z])emb|Emb|embed")  # but not "member"
_PARAMETER_LISTS = {"torch.nn.modules.container.ParameterDict", "torch.nn.modules.container.ParameterList"}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def forward_class(module: Any) -> str:
    """The class that defines the module's `forward`: a subclass with its own may compute anything."""
    return class_name(next((cls for cls in type(module).__mro__ if "forward" in vars(cls)), type(module)))


def refuse_hooks(module: Any) -> None:
    if getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None):
        raise ValueError(f"{type(module).__name__} has forward hooks, which embedkit cannot run")


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unwrapped(module: Any) -> list[Any]:
    """The wrappers from the outside in, and last the module itself."""
    inner = _WRAPPERS.get(class_name(type(module))) or _WRAPPERS.get(forward_class(module))
    return [module, *_unwrapped(getattr(module, inner))] if inner else [module]


def _does_lookups(module: Any) -> bool:
    if type(module).__module__.startswith("torch.jit."):  # only the name of the class is left
        return bool(_SAYS_EMBEDDING.search(getattr(module, "original_name", "")))
    return any(_LOOKUP_CLASS.match(class_name(cls)) for cls in type(module).__mro__)


def _bare_tables(module: Any, path: str) -> Iterator[str]:
    """Matrices that a module keeps under the name of an embedding, and so presumably indexes by itself."""
    owner = path.rpartition(".")[2] if class_name(type(module)) in _PARAMETER_LISTS else type(module).__name__
    unsaved = getattr(module, "_non_persistent_buffers_set", ())
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if getattr(tensor, "ndim", 0) >= 2 and name not in unsaved and _SAYS_EMBEDDING.search(f"{owner} {name}"):
            yield dotted(path, name)


def embedding_modules(model: Any, skip: Collection[str]) -> list[tuple[str, Any]]:
    """(dotted path, module) in the order of definition. Paths leave wrappers out, and the model's own is ""."""
    found: list[tuple[str, Any]] = []
    paths: set[str] = set()

    def wanted(path: str) -> bool:
        paths.add(path)
        return path not in skip

    def visit(outermost: Any, path: str, ancestors: tuple[int, ...]) -> None:
        *wrappers, module = _unwrapped(outermost)
        if id(module) in ancestors or not wanted(path):
            return
        if _does_lookups(module):
            with blaming(f"module {path!r}" if path else "the module"):
                for wrapper in wrappers:
                    refuse_hooks(wrapper)
            found.append((path, module))
            if not forward_class(module).startswith("torch.nn."):  # its children are its own parts
                return
        else:
            for tensor in filter(wanted, _bare_tables(module, path)):
                raise TypeError(
                    f"{shown(tensor)} looks like an embedding table, but is a bare tensor, so its use is unknown; "
                    f"import it with from_checkpoint, or leave it out with skip=[{shown(tensor)}]"
                )
        for name, child in module._modules.items():  # named_children() would give a shared module only once
            if child is not None and name != "parametrizations":
                visit(child, dotted(path, name), (*ancestors, id(module)))

    visit(model, "", ())
    for path in skip:
        if path not in paths and not any(path.startswith(f"{outer}.") for outer in skip):
            raise ValueError(f"skip names {shown(path)}, which the model lacks{suggestion(path, paths)}")
    return found
