"""`hf.shard_batch`: labels, positions, documents, and ranks that disagree."""

import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

pytest.importorskip("transformers")

import transformers

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from ring_attention.hf.batch.reading import read_batch
from tiny_models import make_model, plain, step

X = -100


def _labels_and_positions():
    ids = torch.arange(16)[None]
    for layout in ("contiguous", "striped", "zigzag"):
        shard = hf.shard_batch({"input_ids": ids, "labels": ids}, layout=layout)
        ring = shard["ring"]
        assert shard["position_ids"].tolist() == [ring.positions.tolist()]
        assert ring.unshard(shard["shift_labels"]).tolist() == [[*range(1, 16), X]]
        assert shard["num_items_in_batch"] == 15 / ring.size


def _disagreements():
    """Only the last rank is at fault, and every rank hears of it, in the other ring too."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    good = plain(seed=mesh["data"].get_local_rank())
    for bad, message in (
        ({**good, "input_ids": good["input_ids"].flip(0)}, "disagree on input_ids:"),
        ({**good, "labels": good["labels"] + 1}, "disagree on labels"),
        (plain(22), "different batches"),
        ({**good, "cu_seq_lens_q": [0, 5, 46]}, "disagree on documents"),
        ({**good, "labels": good["labels"][:1]}, "labels has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            hf.shard_batch(bad if dist.get_rank() == 3 else good, mesh["ring"], loss_group=mesh)
    assert hf.shard_batch(good, mesh["ring"])["num_items_in_batch"] == 22


@pytest.mark.parametrize("size", [2, 4])
def test_labels_are_shifted_before_sharding(ranks, size):
    ranks.run(size, _labels_and_positions)


def test_every_rank_raises_when_batches_differ(ranks):
    ranks.run(4, _disagreements)


def _unknown_keywords():
    for function, batch in ((hf.shard_batch, plain()), (hf.shard_batches, [plain()])):
        for name in ("layuot", "cu_seqlens", "seq_len"):
            message = rf"hf.{function.__name__} does not take {name}\..* are loss_group, layout"
            with pytest.raises(TypeError, match=message):
                function(batch, **{name: None} if dist.get_rank() else {})
    assert hf.shard_batch(plain(), layout="striped")["ring"].size == 2


def test_one_ranks_unknown_keyword_is_named_on_all_with_the_right_ones(ranks):
    ranks.run(2, _unknown_keywords)


def _pickled_shard():
    """A classifier's divisor is in no entry of the shard."""
    model = make_model("llama", "TokenClassification").eval()
    batch = {**plain(), "labels": plain()["input_ids"] % 2}
    expected = step(model, batch)
    hf.enable(model)
    shard = hf.shard_batch(batch)
    pickled, original = pickle.dumps(shard), weakref.ref(shard["ring"])
    del shard
    gc.collect()
    assert original() is None
    assert_same(mean_over_ranks(step(model, pickle.loads(pickled))), expected, 1e-4)


def test_a_pickled_shard_keeps_its_notes_once_the_original_is_gone(ranks):
    ranks.run(2, _pickled_shard)


@pytest.mark.parametrize("marker", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_reads_each_mark_of_the_flattening_collator(marker):
    collate = transformers.DataCollatorWithFlattening(
        return_position_ids=marker == "position_ids",
        return_flash_attn_kwargs=marker == "cu_seq_lens_q",
        return_seq_idx=marker == "seq_idx",
    )
    whole = read_batch(collate([{"input_ids": ids} for ids in ([5, 6, 7], [8], [9, 10])]))
    assert whole.cu_seqlens.tolist() == [[0, 3, 4, 6]]
    assert whole.tokens["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1]]
    assert whole.tokens["shift_labels"].tolist() == [[6, 7, X, X, 10, X]]
    assert not whole.rest


def test_cu_seq_lens_run_through_all_rows():
    whole = read_batch({"input_ids": torch.ones(2, 4).long(), "cu_seq_lens_q": [0, 1, 4, 4, 8]})
    assert whole.cu_seqlens.tolist() == [[0, 1, 4], [0, 4, 4]]


@pytest.mark.parametrize(
    ("mask", "positions", "documents"),
    [
        ([0, 0, 1, 1, 1], [1, 1, 0, 1, 2], None),
        ([1, 1, 0, 1, 1], [0, 1, 1, 2, 3], None),
        ([1, 1, 0, 1, 1], [0, 1, 2, 3, 4], None),
        ([1, 1, 1, 1, 0], [0, 1, 0, 1, 0], [[0, 2, 5]]),
    ],
)
@pytest.mark.filterwarnings("ignore:position_ids start again")
def test_the_positions_of_padding_start_no_document(mask, positions, documents):
    found = read_batch({"input_ids": [2] * 5, "attention_mask": mask, "position_ids": positions})
    assert (found.cu_seqlens if documents is None else found.cu_seqlens.tolist()) == documents


def test_a_tokenizers_lists_get_labels():
    ids, mask = [[0, 5, 6, 7], [8, 9, 0, 0]], [[0, 1, 1, 1], [1, 1, 0, 0]]
    shard = hf.shard_batch({"input_ids": ids, "attention_mask": mask, "note": "kept"})
    assert shard["shift_labels"].tolist() == [[X, 6, 7, X], [9, X, X, X]]
    assert (shard["num_items_in_batch"], shard["note"]) == (3, "kept")


def _extras():
    old = torch.arange(44.0).view(2, 22)
    extras = {"old": torch.nn.functional.pad(old, (0, 1)), "listed": [[1] * 23, [2] * 23]}
    shard = hf.shard_batch({**plain(), **extras})
    assert shard["ring"].unshard(shard["old"])[:, :-1].equal(old)
    assert shard["listed"].shape == shard["input_ids"].shape


def test_values_for_each_token_are_sharded(ranks):
    ranks.run(2, _extras)


def test_packing_with_a_mask_is_warned_of_and_either_fix_keeps_the_documents():
    batch = {"input_ids": [[5, 6, 7, 8]], "position_ids": [[0, 1, 0, 1]]}
    masked = {**batch, "attention_mask": [[1, 1, 1, 1]]}
    with pytest.warns(UserWarning, match="one sequence"):
        assert read_batch(masked).cu_seqlens.tolist() == [[0, 2, 4]]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for fixed in (batch, {**masked, "cu_seq_lens_q": [0, 2, 4]}):
            assert read_batch(fixed).cu_seqlens.tolist() == [[0, 2, 4]]


def test_a_batch_without_any_label_does_not_divide_by_zero():
    assert hf.shard_batch({"input_ids": [[5, 6]], "labels": [[X, X]]})["num_items_in_batch"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None}, "no input_ids"),
        ({"input_ids": [[]]}, "at least one token"),
        ({"input_ids": [[1, 2], [3]]}, "padding=True"),
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, "attention_mask has shape"),
        ({"attention_mask": [[1, 1, 2]]}, "other than 0 and 1"),
        ({"cu_seq_lens_q": [0, 2]}, "cu_seq_lens_q is"),
        ({"cu_seq_lens_q": [0, 3], "cu_seq_lens_k": [0, 1, 3]}, "cu_seq_lens_k"),
        ({"num_items_in_batch": 2}, "shard_batches"),
        ({"ring": object()}, "already sharded"),
        ({"old_log_probs": torch.zeros(1, 2)}, "old_log_probs .* Pad it by one"),
        ({"weights": torch.ones(3)}, "weights .* Expand it"),
        ({"position_ids": torch.ones(2, 1, 3)}, "three or four axes"),
    ],
)
def test_refuses_bad_batches(changes, message):
    with pytest.raises(ValueError, match=message):
        hf.shard_batch({"input_ids": [[4, 5, 6]], **changes})
