"""Each public method of `nn.Module` does to embedkit's module what it does to any other, or says that it cannot."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from twins import ROWS, batches, ours, rows_of, theirs, with_gradients, with_top  # noqa: F401

import embedkit as ek
from embedkit.training import Adam

pytestmark = pytest.mark.usefixtures("with_gradients")
BATCH = batches(1)[0]


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fused(request):
    return request.param


def trains(module):
    """Whether a round of training changes the rows."""
    before = rows_of(module).copy()
    (module(BATCH) * torch.ones(1, requires_grad=True)).sum().backward()
    if hasattr(module, "weight"):
        torch.optim.SGD([module.weight], 0.1).step()
    elif hasattr(module, "optimizer"):
        module.optimizer.step()
    module.zero_grad()
    return not np.array_equal(before, rows_of(module))


def converted(method, *args, **kwargs):
    def observe(module):
        assert getattr(module, method)(*args, **kwargs) is module
        result = module({"k": [[0], [1]]})
        return result.dtype, result.device, result.tolist(), trains(module)

    return observe


def hooked(method):
    def observe(module):
        calls = []
        handle = getattr(module, method)(lambda *args: calls.append(len(args)))
        for _ in range(2):
            trains(module)
            module.load_state_dict(module.state_dict())
            handle.remove()
        return calls

    return observe


def members(method, *args):
    def observe(module):
        module.register_parameter("gain", nn.Parameter(torch.ones(2)))
        module.register_buffer("seen", torch.ones(4))
        module.add_module("head", nn.Linear(3, 1))
        module.double()
        state = {name: tensor * 0 + 2 for name, tensor in module.state_dict().items()}
        module.load_state_dict(state)
        assert module.gain[0] == module.seen[0] == module.head.bias[0] == rows_of(module)[0, 0] == 2
        assert module.gain.dtype == module.seen.dtype == module.head.bias.dtype == torch.float64
        found = getattr(module, method)(*args)
        found = [found] if args else [item[1] if isinstance(item, tuple) else item for item in found]
        return [name for name in ("gain", "seen", "head") if any(item is getattr(module, name) for item in found)]

    return observe


def absent(method, *args):
    def observe(module):
        with pytest.raises((RuntimeError, AssertionError, ImportError)) as error:
            getattr(module, method)(*args)
        return error.type

    return observe


def compiled(module):
    module.compile(backend="eager")
    return [module({"k": [[row]]}).tolist() for row in range(3)], trains(module)


def replaced(module):
    module.register_module("head", nn.Linear(3, 1))
    module.set_submodule("head", nn.Identity())
    return repr(module.head)


def visited(module):
    seen = []
    return module.apply(seen.append) is module, seen == [module]


SAME_AS_IN_PYTORCH = {
    **{name: converted(name) for name in ("bfloat16", "cpu", "double", "float", "half")},
    "to": converted("to", "cpu", torch.float64),
    "type": converted("type", torch.float16),
    **{name: absent(name) for name in ("cuda", "ipu", "mtia", "xpu", "get_extra_state")},
    "set_extra_state": absent("set_extra_state", None),
    **{name: hooked(name) for name in dir(nn.Module) if name.endswith("_hook") and name.startswith("register_")},
    **{name: members(name) for name in ("buffers", "children", "modules", "parameters")},
    **{f"named_{name}": members(f"named_{name}") for name in ("buffers", "children", "modules", "parameters")},
    **dict.fromkeys(["register_parameter", "get_parameter"], members("get_parameter", "gain")),
    **dict.fromkeys(["register_buffer", "get_buffer"], members("get_buffer", "seen")),
    **dict.fromkeys(["add_module", "get_submodule"], members("get_submodule", "head")),
    **dict.fromkeys(["register_module", "set_submodule"], replaced),
    "apply": visited,
    "compile": compiled,
    "eval": lambda module: (module.eval().training, module(BATCH).requires_grad),
    "train": lambda module: (module.eval().train().training, trains(module)),
    "extra_repr": lambda module: module.extra_repr() in repr(module),
    "forward": lambda module: module.forward(BATCH).tolist(),
    "requires_grad_": lambda module: [
        (trains(module.requires_grad_(on)), module(BATCH).requires_grad) for on in (False, True)
    ],
    "zero_grad": lambda module: (trains(module), [p.grad for p in module.parameters() if p.grad is not None]),
}
TESTED_APART = {"share_memory", "state_dict", "load_state_dict", "to_empty"}


def test_no_public_method_is_left_out():
    public = {name for name in dir(nn.Module) if name[0] != "_" and callable(getattr(nn.Module, name))}
    assert public == SAME_AS_IN_PYTORCH.keys() | TESTED_APART


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("method", SAME_AS_IN_PYTORCH)
def test_a_method_does_what_it_does_in_pytorch(method, fused):
    if method in ("cuda", "xpu") and getattr(torch, method).is_available():
        pytest.skip("expects the device to be absent")
    assert SAME_AS_IN_PYTORCH[method](ours(fused=fused)) == SAME_AS_IN_PYTORCH[method](theirs())


def test_conversions_change_the_result_and_leave_the_tables(fused):
    module = ours(fused=fused)
    assert module.half().to("meta")(BATCH).is_meta
    assert module.to_empty(device="cpu")(BATCH).dtype == torch.float16
    np.testing.assert_array_equal(rows_of(module), ROWS, strict=True)


def test_a_parent_freezes_and_thaws_the_module(fused):
    outer = nn.ModuleDict({"model": with_top(module := ours(fused=fused)), "other": nn.Linear(1, 1)})
    assert trains(module) and not trains(outer.requires_grad_(False)["model"][0])
    assert not trains(pickle.loads(pickle.dumps(module))) and not trains(copy.deepcopy(module))
    outer.requires_grad_()
    outer["other"].requires_grad_(False)
    assert trains(module)


def test_freezing_between_forward_and_backward(fused):
    loss = (module := ours(fused=fused))(BATCH).sum()
    module.requires_grad_(False)
    loss.backward()
    assert module.trainer.steps == module.trainer.gradient_norm() == 0


def test_freezing_each_parameter(fused):
    model = with_top(module := ours(fused=fused))
    for parameter in model.parameters():
        parameter.requires_grad = False
    assert not trains(module)


def doubled(module, inputs, result):
    return 2 * result


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded])
def test_a_copy_keeps_all_that_a_module_has(copied, fused):
    module = ours(fused=fused).eval().double()
    module.note, module.head = "tea", nn.Linear(3, 1)
    module.register_forward_hook(doubled)
    twin = copied(module)
    assert (twin.training, twin.note) == (False, "tea") and twin.engine is twin.trainer.engine
    torch.testing.assert_close(twin.state_dict(), module.state_dict())
    torch.testing.assert_close(twin({"k": [0]}), 2 * torch.tensor(ROWS[:1]).double())
    assert trains(twin.train()) and np.array_equal(rows_of(module), ROWS)


def test_the_state_dict_has_the_same_keys_either_way(fused):
    module = ours(Adam(0.1), fused=fused)
    state = module.state_dict()
    assert list(state) == ["tables.t", "training.counters", "training.tables.t.0", "training.tables.t.1"]
    result = module.load_state_dict({"tables.t": state["tables.t"], "tables.u": state["tables.t"]}, strict=False)
    assert result == (list(state)[1:], ["tables.u"])
    module.load_state_dict(state | {"tables.t": state["tables.t"] * 2}, assign=True)
    np.testing.assert_array_equal(rows_of(module), ROWS * 2)


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32])
def test_loading_converts_as_pytorch_does(format, given):
    module, plain = ours(Adam(0.1), format=format), theirs().to(getattr(torch, format))
    state = {name: (tensor * 3 + 1).to(given) for name, tensor in module.state_dict().items()}
    module.load_state_dict(state), plain.load_state_dict({"weight": state["tables.t"]})
    np.testing.assert_array_equal(rows_of(module).astype(np.float32), rows_of(plain))
    assert module.trainer.steps == 1


@pytest.mark.parametrize(
    ("format", "name", "tensor", "message"),
    [
        (
            "float16",
            "tables.t",
            torch.eye(6, 3).flip(0) * 1e5,
            r"tables.t\[3, 2\] is 100000, which float16 cannot hold",
        ),
        ("float32", "tables.t", torch.ones(6, 3).double() * 1e300, "which float32 cannot hold"),
        ("float32", "training.counters", torch.tensor([1.5, 0]), "is 1.5, which int64 cannot hold"),
        ("float32", "tables.t", torch.ones(6, 3, dtype=torch.uint8), r"is uint8\[6, 3\], not float32"),
        ("float32", "tables.t", torch.ones(6, 3, device="meta"), "meta device"),
        ("float32", "tables.t", "tea", "is a str, not a tensor"),
    ],
)
def test_loading_refuses_what_does_not_fit_and_changes_nothing(format, name, tensor, message):
    module = ours(Adam(0.1), format=format)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({key: value + 1 for key, value in before.items()} | {name: tensor})
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_refusal_of_many_tables_is_short():
    module = ek.interop.to_torch(ek.Engine([ek.Feature(f"f{n}", ek.Table(f"t{n}", ROWS)) for n in range(300)]))
    with pytest.raises(RuntimeError, match="cannot be loaded either") as error:
        module.load_state_dict(dict.fromkeys(module.state_dict(), torch.ones(1)))
    assert len(str(error.value)) < 1000
