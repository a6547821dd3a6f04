"""The Python examples of the README and the docs run, and their links lead somewhere.

Each example runs on two CPU ranks, by itself. Names that it takes for granted come from `GIVEN`.
One that cannot run has `<!-- not run: the reason -->` on the line above it.
"""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import torch.distributed as dist
from markdown_it import MarkdownIt
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from oracle import draw
from ring_attention import Ring, attention, nn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RANKS, SHARD = 2, 12


def _parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _anchor(heading):
    """What GitHub calls a section."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def _examples(page):
    section = page.name
    for before, token in pairwise(_parse(page)):
        if before.type == "heading_open" and before.tag != "h1":
            section = f"{page.name}#{_anchor(token.content)}"
        if token.type == "fence" and token.info in ("python", "py"):
            excuse = re.fullmatch(r"<!-- not run: (.+) -->\n", before.content)
            marks = [pytest.mark.skip(reason=excuse[1])] if excuse else []
            code = "\n" * (token.map[0] + 1) + token.content  # Tracebacks name the page's lines.
            yield pytest.param(page, section, code, id=section, marks=marks)


def _shards():
    q, k, v = draw(n=SHARD)
    seq_len = RANKS * SHARD
    tokens = torch.randint(50, (2, seq_len))
    return {
        "q": q,
        "k": k,
        "v": v,
        "tokens": tokens,
        "seq_len": seq_len,
        "boundaries": [0, 7, seq_len],
    }


def _heads_first():
    q, k, v = (x.transpose(1, 2) for x in draw(n=SHARD))
    keep = torch.rand(2, SHARD) > 0.2
    return {"q": q, "k": k, "v": v, "mask": keep, "keep": keep, "ring": Ring(RANKS * SHARD)}


def _cache():
    q, k, v = draw(n=1, m=SHARD)
    ring = Ring(RANKS * SHARD)
    return {"q": q, "k": k, "v": v, "new": torch.tensor([ring.seq_len]), "held": ring.positions}


def _own_model():
    decoder, shards = nn.Decoder(50, 16, 1, 2), _shards()
    return {
        "Ring": Ring,
        "F": torch.nn.functional,
        "dist": dist,
        "mesh": init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("data", "ring")),
        "model": lambda ids, positions, ring: decoder(ids, ring=ring),
        "ids": shards["tokens"],
        "boundaries": shards["boundaries"],
        "labels_in_all_rings": shards["tokens"][:, 1:].numel(),
    }


def _hugging_face():
    from ring_attention import hf
    from tiny_models import make_model, padded, plain

    return {
        "hf": hf,
        "model": make_model(),
        "loader": [plain(), padded()],
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    }


def _accumulation():
    given = _hugging_face()
    given["hf"].enable(given["model"])
    return given | {
        "init_device_mesh": init_device_mesh,
        "DistributedSampler": torch.utils.data.DistributedSampler,
        "device": torch.device("cpu"),
        "rings": 1,
        "ring_size": RANKS,
        "dataset": given["loader"],
        "micro_batches": given["loader"],
        "optimizer": torch.optim.SGD(given["model"].parameters()),
    }


def _trainer():
    from transformers import TrainingArguments, default_data_collator

    return _hugging_face() | {
        "args": TrainingArguments(max_steps=1, use_cpu=True, save_strategy="no"),
        "data": [{"input_ids": ids} for ids in torch.randint(50, (8, SHARD))],
        "collate": default_data_collator,
    }


def _checkpointing():
    return _hugging_face() | {
        "checkpoint": checkpoint,
        "layer": lambda x, ring: attention(x, x, x, ring=ring),
        "x": draw(n=SHARD)[0].requires_grad_(),
        "ring": Ring(RANKS * SHARD),
    }


GIVEN = {
    "README.md": _shards,
    "ring.md": _shards,
    "interfaces.md#flashattention": _heads_first,
    "interfaces.md#scaled_dot_product_attention": _heads_first,
    "interfaces.md#decoding": _cache,
    "training.md#your-own-model": _own_model,
}
GIVEN_WITH_TRANSFORMERS = {
    "training.md#hugging-face-models": _hugging_face,
    "training.md#the-loss": _accumulation,
    "training.md#ringtrainer": _trainer,
    "training.md#activation-checkpointing": _checkpointing,
}
EXAMPLES = [example for page in PAGES for example in _examples(page)]


def _run(page, code, given, folder):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        exec(compile(code, page, "exec"), {"__name__": "__main__", **given()})


@pytest.mark.parametrize(("page", "section", "code"), EXAMPLES)
def test_example_runs(ranks, tmp_path, page, section, code):
    if given := GIVEN_WITH_TRANSFORMERS.get(section):
        pytest.importorskip("transformers")
        pytest.importorskip("accelerate")
        from tiny_models import as_under_torchrun

        ranks.run(RANKS, as_under_torchrun, _run, page, code, given, tmp_path)
    else:
        ranks.run(RANKS, _run, page, code, GIVEN.get(section, dict), tmp_path)


def _links(page):
    for token in _parse(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield child.attrs.get("href") or child.attrs["src"]
        if token.type in ("html_block", "inline"):
            yield from re.findall(r'<\w[^>]* (?:href|src)="([^"]*)"', token.content)


def _leads_somewhere(page, link):
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    if url.scheme:
        return True
    if not (url.fragment and target.suffix == ".md" and target.exists()):
        return target.exists()
    pairs = pairwise(_parse(target))
    return url.fragment in {_anchor(b.content) for a, b in pairs if a.type == "heading_open"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link for link in _links(page) if not _leads_somewhere(page, link)] == []
