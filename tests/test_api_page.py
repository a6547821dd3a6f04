"""`docs/api.md` lists every public name, command and script, and none that does not exist."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import ring_attention
from oracle import draw
from ring_attention import compat
from ring_attention.cli import main

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
INTERNAL = ARCHITECTURE.partition("## Internal names")[2].partition("\n## ")[0]
# Copies of the `finetune.py` of version 0.1.0 may use these, which the page does not advertise.
UNADVERTISED = [
    "ring_attention.checkpoint:check_writable",
    *(f"ring_attention.cli.arguments:{name}" for name in ("TokenRange", "NumberRange")),
    *(f"ring_attention.cli.arguments:{name}" for name in ("NamedPath", "explaining_errors")),
]
# All that these modules have in `__all__` is public.
FOR_USERS = [
    "ring_attention",
    *(f"ring_attention.{name}" for name in ("masks", "nn", "hf", "checkpoint", "text", "compat")),
    "ring_attention.diffusion",
    *(module.name for module in pkgutil.iter_modules(compat.__path__, "ring_attention.compat.")),
]


def _listed_names():
    yield from _names_in(PAGE.partition("## Commands")[0])
    yield from _names_in(INTERNAL)
    yield from UNADVERTISED


def _names_in(text):
    """`module:name` for each name in a table's first column, under the modules last named there."""
    modules = []
    for cell in re.findall(r"^\|(.*?)\|", text, re.MULTILINE):
        spans = re.findall(r"`(.*?)`", cell)
        named = [span for span in spans if span.split(".")[0] in ("ring_attention", "ring_kernels")]
        modules = named or modules
        yield from (f"{module}:{name}" for module in modules for name in spans if name not in named)


def _public_names():
    for module in FOR_USERS:
        names = getattr(importlib.import_module(module), "__all__", ())
        yield from (f"{module}:{name}" for name in names)


def test_every_public_name_is_listed():
    pytest.importorskip("transformers")

    def identity(path):
        """A name that several modules export needs only one entry."""
        return path.partition(":")[2], id(pkgutil.resolve_name(path))

    listed = {identity(path) for path in _listed_names()}  # This raises for a name that is gone.
    missing = {path for path in _public_names() if identity(path) not in listed}
    assert sorted(path for path in missing if f"`{path}`" not in PAGE) == []


def test_every_command_and_script_is_listed():
    assert set(re.findall(r"`ring-attention (\w+)`", PAGE)) == set(main.commands)
    scripts = {path.name for path in (ROOT / "scripts").iterdir() if path.suffix in (".py", ".sh")}
    assert set(re.findall(r"`scripts/(.*?)`", PAGE)) == scripts


@pytest.mark.parametrize(
    ("name", "pairing"), [("attention", [0, 0, 1, 1]), ("ring_flash_attn", [0, 1, 0, 1])]
)
def test_heads_pair_as_the_page_says(name, pairing):
    q, k, v = draw(1, 3, heads=4, kv_heads=2)
    out = getattr(ring_attention, name)(q, k, torch.arange(2.0)[:, None].expand_as(v))
    assert out[0, 0, :, 0].round().tolist() == pairing
    assert ", ".join(map(str, pairing)) in PAGE
