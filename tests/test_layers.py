"""Imports point down the layers only, and the tree stays small enough to show them."""

import ast
from pathlib import Path

import pytest

from ring_attention import Ring

ROOT = Path(__file__).parents[1]

# From the top down. Modules may import their own layer too. "__init__" is the package itself.
LAYERS = {
    "ring_attention": [
        "__main__ cli",
        "checkpoint text",
        "__init__ hf diffusion compat nn sampler",
        "functional decoding indexer selection merging interfaces validation ring checkpointing "
        "launch local_ranks",
        "launchers",
        "runtime",
        "transport",
        "planning",
        "masks groups",
        "patching torch_helpers torch_internals",
    ],
    "ring_kernels": [
        "choice sparse_choice",
        "cudnn",
        "triton cuda trial sparse_trial",
        "reference sparse_reference",
        "__init__ contract sparse_contract band strides tables tile_order cache",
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


def test_in_the_core_only_the_transport_and_what_makes_groups_use_torch_distributed():
    top = DEPTHS["ring_attention", "ring"]
    users = {
        module[1]
        for module, path in SOURCES
        if DEPTHS.get(module, 0) >= top
        and any(name.startswith("torch.distributed") for name in _imports(path))
    }
    assert users == {"transport", "groups", "launch", "local_ranks"}


ADAPTERS = [path for module, path in SOURCES if module[1] in ("hf", "nn", "diffusion", "compat")]
BELOW_THE_RING = tuple(f"ring_attention.{name}" for name in ("runtime", "transport", "planning"))


@pytest.mark.parametrize("path", ADAPTERS, ids=[path.name for path in ADAPTERS])
def test_a_ring_is_an_adapters_only_door(path):
    assert not [name for name in _imports(path) if name.startswith(BELOW_THE_RING)]
    private = {name for name in dir(Ring(0)) if name.startswith("_") and not name.endswith("__")}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr in private:
            # An adapter's own objects and masks may have private members of the same names.
            assert ast.unparse(node.value) in ("self", "mask"), f"{path}:{node.lineno}"


def _patches(node, imported):
    """Whether `node` replaces a method or a library's name, or reads a private name of one."""
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        return called in ("setattr", "delattr") or called.endswith("Interface.register")
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        is_vars = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "vars"
        return is_vars and "_ring_" not in ast.unparse(node.slice)  # Such a name is our own.
    if not isinstance(node, ast.Attribute):
        return False
    owner = ast.unparse(node.value)
    if isinstance(node.ctx, ast.Store):
        return (node.attr == "forward" and owner != "self") or owner.partition(".")[0] in imported
    return node.attr in PRIVATE_NAMES


# Those that `patching.py` reads as attributes.
PRIVATE_NAMES = {
    node.attr
    for node in ast.walk(ast.parse((ROOT / "ring_attention/patching.py").read_text()))
    if isinstance(node, ast.Attribute) and node.attr.startswith("_") and "__" not in node.attr
}


def test_only_one_module_patches_other_libraries():
    patchers = set()
    for path in (ROOT / "ring_attention").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        if any(_patches(node, imported) for node in nodes):
            patchers.add(path.name)
    assert patchers == {"patching.py"}
