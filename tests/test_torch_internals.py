"""Private PyTorch names are used in one file, and the library outlives the loss of each."""

import ast
import datetime
import importlib
import pkgutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from oracle import check, draw
from ring_attention import attention, decode, torch_internals
from ring_attention.runtime import operators

ROOT = Path(__file__).parents[1]
ADAPTERS = {"cli", "compat", "diffusion", "hf", "nn"}
# `patching.py` has the private names of the libraries that the adapters serve.
HOMES = ("torch_internals.py", "patching.py")
CORE = [
    path
    for path in (*ROOT.glob("ring_attention/**/*.py"), *ROOT.glob("kernels/**/*.py"))
    if path.relative_to(ROOT).parts[1] not in ADAPTERS and path.name not in HOMES
]
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator)
        return operator(*args, **kwargs or {})


@pytest.fixture
def restored():
    yield
    importlib.reload(torch_internals)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C:_len_torch_dispatch_stack",
        "torch._C:_are_functorch_transforms_active",
        "torch.autograd:_profiler_enabled",
        "torch:_assert_async",
    ],
)
def test_the_library_works_without(name, restored, monkeypatch):
    module, attribute = name.split(":")
    with monkeypatch.context() as patch:  # PyTorch needs some of them itself, so they come back.
        patch.delattr(pkgutil.resolve_name(module), attribute)
        importlib.reload(torch_internals)

    check(*draw(n=8), causal=True)
    with _Operators() as watch:
        attention(*draw(n=8))
    assert operators.forward in watch.seen
    with torch.profiler.profile():
        assert torch_internals.profiler_is_on()
    with pytest.raises(ValueError, match="not ascending"):
        decode(*draw(n=2), query_positions=-torch.arange(2), key_positions=torch.arange(2))
    if attribute == "_assert_async":
        with pytest.raises(ValueError, match="on a GPU"):
            torch_internals.require(
                mock.MagicMock(is_cuda=True, __bool__=lambda _: False), "on a GPU"
            )


def test_tangents_are_still_refused_without_the_forward_mode_level(monkeypatch):
    monkeypatch.setattr(torch_internals, "forward_ad", SimpleNamespace())
    q, k, v = draw(n=8)
    check(q, k, v)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        attention(forward_ad.make_dual(q, q), k, v)


def test_a_group_or_a_backend_without_its_private_methods(monkeypatch):
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=7))
    assert (
        torch_internals.group_timeout(SimpleNamespace(get_group_store=lambda: store)).seconds == 7
    )
    needed = {
        "_start_coalescing": None,
        "_end_coalescing": None,
        "Options": SimpleNamespace(_timeout=None),
    }
    assert torch_internals.can_drive(SimpleNamespace(**needed))
    for lost in needed:
        left = {name: value for name, value in needed.items() if name != lost}
        assert not torch_internals.can_drive(SimpleNamespace(**left))
    monkeypatch.delattr(dist.distributed_c10d, "_resolve_process_group")
    assert torch_internals.group_named("0") is None


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs PyTorch with NCCL")
def test_the_installed_nccl_backend_has_the_private_members():
    nccl, timeout = dist.ProcessGroupNCCL, datetime.timedelta(seconds=7)
    assert torch_internals.can_drive(nccl)
    options = nccl.Options()
    torch_internals.set_timeout(options, timeout)  # Its class accepts no new attribute.
    assert options._timeout == timeout
    backend = mock.Mock(spec=nccl)  # A real one needs a GPU.
    torch_internals.start_coalescing(backend)
    assert torch_internals.end_coalescing(backend) is backend._end_coalescing.return_value
    backend._start_coalescing.assert_called_once_with()


def _private_names(source):
    """The private attributes that `source` reads, by dot or by `getattr`, and torch's imports."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [str(getattr(node.args[1], "value", ""))]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                names += parts if parts[0] == "torch" else []
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def _defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Attribute, ast.Name)) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def test_no_other_file_of_the_core_uses_a_private_name():
    sources = {path: path.read_text() for path in CORE}
    own = NAMED_TUPLE.union(*map(_defined_names, sources.values()))
    used = {path.name: set(_private_names(source)) - own for path, source in sources.items()}
    assert not {name: found for name, found in used.items() if found}


def test_the_search_finds_each_spelling():
    source = "import torch._a\nfrom torch._b import _c\nx._d.__doc__\ngetattr(x, '_e', None)"
    assert set(_private_names(source)) == {"_a", "_b", "_c", "_d", "_e"}
