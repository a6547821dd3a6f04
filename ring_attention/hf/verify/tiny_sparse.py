"""Small copies of sparse models, whose budgets of keys are far below a test's few tokens."""

import copy
from typing import Any

from transformers import PreTrainedModel

# With few heads, ReLU gives many scores of 0, and transformers breaks such ties by a row's length.
_SIZES = {
    32: "index_n_heads indexer_n_heads ple_embed_dim",
    16: "index_head_dim indexer_head_dim",
    8: "index_topk indexer_budget o_lora_rank hc_lowrank make_ngram_vocab_size_divisible_by",
    4: "index_kpool indexer_compress_ratio index_block_size",
    3: "index_topk_blocks",
    2: "o_groups heads_per_ngram",
    101: "ngram_vocab_size_base",
}
_BUDGETS = ("index_topk", "token_budget", "topk_blocks")  # An indexer's names for its own.
_WHOLE_BUDGET = 256
_SELECTS = "indexed_attention"


def shrink_sparse(settings: dict[str, Any], given: dict[str, Any]) -> None:
    """Fit `settings`, whose layers are already few, to the sparse layers of those `given`."""
    if not given.keys() & {"index_head_dim", "indexer_head_dim"}:
        return
    for size, names in _SIZES.items():
        settings |= {name: size for name in names.split() if given.get(name) is not None}
    if "index_topk_blocks" in given:  # Each head picks for one K/V head.
        settings["index_n_heads"] = settings["num_key_value_heads"]
    if "compress_rates" in given:  # Its budget counts groups.
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
        settings |= {"compress_rates": rates, "index_topk": 2, "num_key_value_heads": 1}
        del settings["qk_rope_head_dim"]
    if given.get("ple_layer_ids"):
        settings["ple_layer_ids"] = [settings["layer_types"].index("linear_attention") + 1]
    if "indexer_types" in given:
        _share(settings, given)


def _share(settings: dict[str, Any], given: dict[str, Any]) -> None:
    """If any layers share a selection or latents, one more layer shares those of a sparse one."""
    depth = len(settings["layer_types"])
    indexers, sources = ["full"] * depth, list(range(depth))
    shares_latents = any(x != i for i, x in enumerate(given.get("kv_source_layers") or ()))
    shares_selection = "shared" in given["indexer_types"]
    if (shares_latents or shares_selection) and _SELECTS in settings["layer_types"]:
        first = settings["layer_types"].index(_SELECTS)
        for name in settings.keys() & {"layer_types", "mlp_layer_types", "no_rope_layers"}:
            settings[name].insert(first, settings[name][first])
        indexers.insert(first + 1, "shared" if shares_selection else "full")
        sources.append(depth)
        sources[first + 1] -= shares_latents
    settings |= {"num_hidden_layers": len(indexers), "indexer_types": indexers}
    if "kv_source_layers" in given:
        settings["kv_source_layers"] = sources


def without_budgets(model: PreTrainedModel) -> PreTrainedModel | None:
    """A copy whose indexers pick every key, or `None` if it has no indexer."""
    if not _budgets(model):
        return None
    for indexer, name in _budgets(dense := copy.deepcopy(model)):
        vars(indexer).update({name: _WHOLE_BUDGET})
    return dense


def _budgets(model: PreTrainedModel) -> list[tuple[Any, str]]:
    indexers = (x for x in model.modules() if type(x).__name__.endswith("Indexer"))
    return [(x, name) for x in indexers for name in _BUDGETS if hasattr(x, name)]
