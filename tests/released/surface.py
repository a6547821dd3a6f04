"""Describes the public names of the package on the path, as JSON.

`data/surface.json` is this script's output for the release, commit 7da4602.
"""

import dataclasses
import importlib
import inspect
import json

import click

# `None` stands for the module's `__all__`, or without one for the public names that it defines.
MODULES = {
    "ring_attention": None,
    "ring_attention.nn": None,
    "ring_attention.hf": None,
    "ring_attention.checkpointing": ["keep_attention", "policy"],
    "ring_attention.launch": ["launch", "World"],
    "ring_attention.masks": ["make_mask", "band", "Mask"],
    "ring_attention.transport": ["LostPeerError"],
    "ring_attention.checkpoint": ["save", "load", "check_writable"],
    "ring_attention.text": ["read_texts"],
    "ring_attention.cli": ["main"],
    "ring_attention.compat": None,
    "ring_attention.compat.distributed": None,
    "ring_attention.compat.flash_attn": None,
    "ring_attention.compat.ring": None,
    "ring_attention.compat.ring_attention": None,
    "ring_attention.compat.ring_flash_attention": None,
    "ring_attention.compat.ring_flash_attention_cuda": None,
    "ring_attention.compat.tree_attn_decoding": None,
    "ring_attention.compat.zig_zag_attention": None,
    "ring_kernels.contract": None,
    "ring_kernels.reference": ["refusal", "output_dtype", "forward", "Backward"],
    "ring_kernels.choice": ["BACKENDS", "choose", "refusal"],
}


def parameters(function):
    """The name, kind and default of each parameter. A required one has the default `None`."""
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": None if p.default is p.empty else repr(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def flags(command):
    """Every spelling of a command's options, and the names of its arguments."""
    return sorted(name for p in command.params for name in (*p.opts, *p.secondary_opts))


def _names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def _describe(path, value):
    if isinstance(value, click.Command):
        yield path, None
    elif inspect.isclass(value):
        constructed = {"__init__", "__new__"} & vars(value).keys()
        protocol = getattr(value, "_is_protocol", False)
        yield path, parameters(value) if constructed and not protocol else None
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for name, member in vars(value).items():
            if not name.startswith("_") and name not in (field.name for field in fields):
                yield from _describe(f"{path}.{name}", getattr(value, name, member))
    else:
        yield path, parameters(value) if callable(value) else None


def describe():
    found = {}
    for name, names in MODULES.items():
        module = importlib.import_module(name)
        for public in names or _names(module):
            found.update(_describe(f"{name}:{public}", getattr(module, public)))
    return found


if __name__ == "__main__":
    import runpy
    import sys
    from pathlib import Path

    from ring_attention.cli import main

    commands = {f"ring-attention {name}": flags(x) for name, x in main.commands.items()}
    for path in sorted(Path(sys.argv[1]).glob("*.py")):
        if isinstance(command := runpy.run_path(str(path)).get("main"), click.Command):
            commands[f"scripts/{path.name}"] = flags(command)
    lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in {**describe(), **commands}.items())
    print("{\n" + ",\n".join(lines) + "\n}")
