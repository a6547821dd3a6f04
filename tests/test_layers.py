"""Imports point down the layers only, and the tree stays small enough to show them."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the top down. Modules may import their own layer too. "__init__" is the package itself.
LAYERS = {
    "ring_attention": [
        "__main__ cli checkpoint text",
        "training",
        "__init__ hf diffusion compat nn",
        "functional decoding interfaces validation ring checkpointing launch",
        "runtime",
        "transport",
        "planning",
        "masks torch_internals",
    ],
    "ring_kernels": [
        "choice",
        "triton cuda",
        "reference",
        "__init__ contract band strides tables tile_order cache",
    ],
}
DEPTHS = {
    (package, name): depth
    for depth, (package, layer) in enumerate((p, layer) for p in LAYERS for layer in LAYERS[p])
    for name in layer.split()
}
SOURCES = [
    (path.relative_to(base).with_suffix("").parts[:2], path)
    for base, package in ((ROOT, "ring_attention"), (ROOT / "kernels", "ring_kernels"))
    for path in sorted((base / package).rglob("*.py"))
]


def _imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(("module", "path"), SOURCES, ids=[path.name for _, path in SOURCES])
def test_imports_point_down(module, path):
    assert module in DEPTHS, f"Give {module} its place in LAYERS."
    for name in _imports(path):
        package, child, *_ = *name.split("."), "__init__"
        if package in LAYERS:
            depth = DEPTHS.get((package, child), DEPTHS[package, "__init__"])
            assert depth >= DEPTHS[module], f"{path} imports {name}, which is above it"


def test_only_the_transport_uses_torch_distributed_in_the_core():
    top = DEPTHS["ring_attention", "runtime"]
    users = {
        module[1]
        for module, path in SOURCES
        if DEPTHS.get(module, 0) >= top
        and any(name.startswith("torch.distributed") for name in _imports(path))
    }
    assert users == {"transport"}


def test_the_root_has_at_most_twelve_modules():
    assert len(list((ROOT / "ring_attention").glob("*.py"))) <= 12
