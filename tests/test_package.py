"""The built wheel, used from another folder, and the package without its optional company."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ring_attention
from command import TINY, losses, train

ROOT = Path(__file__).parent.parent

EVERY_ENTRY_POINT = """
import os, runpy, torch
import ring_attention, ring_kernels
from oracle import check, check_ring, draw, error
from ring_attention import Ring, nn
from ring_attention.launch import launch
from ring_kernels.choice import BACKENDS, unsupported_reason
from ring_kernels.contract import Features

for package in (ring_attention, ring_kernels):
    assert package.__file__.startswith(os.environ["WHEEL"]), package.__file__

def gradient(backend, ring):
    torch.manual_seed(0)
    model, tokens = nn.Decoder(8, 16, 1, 1, backend=backend), torch.randint(8, (1, 32))
    logits = model(tokens) if ring is None else ring.unshard(model(ring.shard(tokens), ring=ring))
    nn.cross_entropy(logits, nn.next_token_labels(tokens)).backward()
    torch.distributed.all_reduce(model.embedding.weight.grad)
    return model.embedding.weight.grad

with launch("cpu") as world:
    assert world.size == 2
    features = Features(torch.float32, 16, 16)
    usable = [b for b in BACKENDS if not unsupported_reason(b, world.device, features)]
    for backend in usable:
        check(*draw(1, 32, 1), backend=backend, causal=True)
        check_ring(Ring(32), *draw(1, 32, 1), backend=backend, causal=True)
        assert error(gradient(backend, Ring(32)), gradient("reference", None)) < 1e-5
        world.say(f"checked {backend}")
    try:
        runpy.run_module("ring_attention", run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 0
assert not torch.distributed.is_initialized()
"""

BARE = """
import sys
sys.modules.update(dict.fromkeys(["triton", "cuda", "numpy", "flash_attn"]))
from oracle import check, draw
from ring_attention.cli import main

check(*draw(n=32), causal=True)
main()
"""


def python(folder, path, *arguments, **variables):
    """Run Python in `folder`, finding the project on `path`."""
    path = os.pathsep.join(map(str, [*path, ROOT / "tests", ROOT / "scripts"]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder into which a freshly built wheel was unpacked."""
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    (built,) = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


def test_the_wheel_holds_every_source_and_the_command(wheel):
    assert files(wheel / "ring_attention") == files(ROOT / "ring_attention")
    assert files(wheel / "ring_kernels") == files(ROOT / "kernels" / "ring_kernels")
    (entry_points,) = wheel.glob("*.dist-info/entry_points.txt")
    assert "ring-attention = ring_attention.cli:main" in entry_points.read_text()
    assert entry_points.parent.name == f"ring_attention-{ring_attention.__version__}.dist-info"


def test_the_wheel_runs_forward_and_backward_under_torchrun(wheel, tmp_path):
    (tmp_path / "job.py").write_text(EVERY_ENTRY_POINT)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    arguments = *torchrun.split(), "job.py", "train", *TINY
    output = python(tmp_path, [wheel], *arguments, WHEEL=str(wheel), TRITON_INTERPRET="1")
    assert "checked reference" in output
    assert "1 ring(s) of 2" in output
    assert losses(0, output) == pytest.approx(losses(*train()), abs=1.5e-4)


def test_it_runs_without_triton_or_numpy_beside_a_broken_transformers(tmp_path):
    for name in ("transformers", "flash_attn"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('a broken install')")
    output = python(tmp_path, [tmp_path, ROOT, ROOT / "kernels"], "-c", BARE, "train", *TINY)
    assert losses(0, output) == pytest.approx(losses(*train()), abs=1.5e-4)


LAZY = """
import sys
import ring_attention
from ring_attention import FlashAttention, LostPeerError, Ring, attention, decode

assert not hasattr(ring_attention, "flash_attn_func")
assert "RingTransformer" in dir(ring_attention)
assert not [name for name in sys.modules if name.startswith("ring_attention.compat")]
assert ring_attention.compat.RingAttention is ring_attention.RingAttention
assert LostPeerError is ring_attention.transport.LostPeerError
from ring_attention import *
print(tree_attn_decode.__name__)
"""


def test_compat_is_loaded_only_when_one_of_its_names_is_asked_for(tmp_path):
    assert python(tmp_path, [ROOT, ROOT / "kernels"], "-c", LAZY) == "tree_attn_decode\n"


TYPED = """
from torch import Tensor
from ring_attention import Ring, RingAttention, attention

def use(q: Tensor, ring: Ring) -> RingAttention:
    out: Tensor = attention(q, q, q, causal=True, window=(4, None), cu_seqlens=[0, 8], ring=ring)
    pair: tuple[Tensor, Tensor] = attention(q, q, q, softcap=30, return_lse=True)
    attention(q, q, q, casual=True)  # wrong
    attention(q, q, q, window="big")  # wrong
    attention(q, q, q, casual=True, window="big")  # wrong
    out = attention(q, q, q, return_lse=True)  # wrong
    return RingAttention(dim="wide")  # wrong
"""


def test_a_type_checker_sees_the_real_keywords(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)  # For the project's settings, and for its cache.
    (tmp_path / "user.py").write_text(TYPED)
    report, *_ = api.run([str(tmp_path / "user.py")])
    rejected = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(TYPED.splitlines(), start=1)
    assert rejected == {number for number, line in lines if line.endswith("# wrong")}, report
