"""The Python examples of the README and the docs are right, and their links lead somewhere.

Each example runs by itself on two CPU ranks, and `doc_checks.py` compares its results with dense
attention or with one process. An example that cannot run has `<!-- not run: the reason -->` on the
line above it.
"""

import re
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

from doc_checks import CHECKS, CHECKS_WITH_TRANSFORMERS, POOLS, RANKS, Names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


# The tutorial's examples build on each other, so `test_tutorial.py` runs them.
EXAMPLES = [x for page in PAGES if page.name != "tutorial.md" for x in _examples(page)]


def _on_rank(page, code, check, folder):
    def run(**given):
        names = Names(given, __name__="__main__")
        exec(compile(code, page, "exec"), names)
        return names

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        if check:
            check(run)
        else:
            run()


@pytest.mark.parametrize(("page", "section", "code"), EXAMPLES)
def test_an_example_runs_and_gives_the_right_result(request, tmp_path, page, section, code):
    pool, size = POOLS.get(section, ("ranks", RANKS))
    ranks = request.getfixturevalue(pool)
    if check := CHECKS_WITH_TRANSFORMERS.get(section):
        pytest.importorskip("transformers")
        pytest.importorskip("accelerate")
        if "trl" in section:
            pytest.importorskip("trl")
        from tiny_models import HAS_TENSOR_PARALLELISM, as_under_torchrun

        if "lightning" in section and not find_spec("lightning"):
            pytest.skip("needs Lightning")
        if "tensor-parallelism" in section and not HAS_TENSOR_PARALLELISM:
            pytest.skip("needs tensor parallelism beside FSDP")
        ranks.run(size, as_under_torchrun, _on_rank, page, code, check, tmp_path)
    else:
        ranks.run(size, _on_rank, page, code, CHECKS.get(section), tmp_path)


def test_every_check_belongs_to_an_example():
    """Otherwise, renaming a heading would leave its example unchecked."""
    assert {*CHECKS, *CHECKS_WITH_TRANSFORMERS} <= {example.id for example in EXAMPLES}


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
