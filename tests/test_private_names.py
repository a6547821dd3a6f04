"""The installed libraries still have each private name that `patching.py` uses.

Many are read with a default, so one that a library has renamed would raise no error.
"""

import ast
import functools
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import deepspeed_folder
from ring_attention import patching

# For each library, the files that define what `patching.py` may name.
SOURCES = {
    "torch": ["nn/modules/module.py", "distributed/fsdp/_fully_shard/_fsdp_state.py"],
    "transformers": [
        "*.py",
        "distributed/*.py",
        "generation/*.py",
        "utils/*.py",
        "integrations/deepspeed.py",
    ],
    "accelerate": ["*.py"],
    "datasets": ["arrow_dataset.py"],
    "peft": ["*.py"],
    "trl": ["trainer/*.py", "models/*.py"],
    "diffusers": ["hooks/*.py", "models/*.py"],
    "deepspeed": ["runtime/zero/partition_parameters.py"],
}


def _private_names():
    nodes = list(ast.walk(ast.parse(Path(patching.__file__).read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    pieces = {x for node in nodes if isinstance(node, ast.JoinedStr) for x in node.values}
    used |= {str(x.value) for x in nodes if isinstance(x, ast.Constant) and x not in pieces}
    private = {name for name in used if re.fullmatch(r"(_|ds_)(?!ring_)[a-zA-Z]\w+", name)}
    return sorted(private - set(dir(sys)))


@functools.cache
def _words(library):
    """It reads the library and does not import it."""
    spec = PathFinder.find_spec(library, [*sys.path, str(deepspeed_folder.FOLDER)])
    if spec is None:
        pytest.skip(f"needs {library}")
    paths = (
        path for pattern in SOURCES[library] for path in Path(spec.origin).parent.glob(pattern)
    )
    return {word for path in paths for word in re.findall(r"\w+", path.read_text("utf-8"))}


@pytest.mark.parametrize("name", _private_names())
def test_a_library_still_has_the_name(name):
    assert any(name in _words(library) for library in SOURCES)
