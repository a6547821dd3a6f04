"""A new kind of layer needs a `Feature` and a place in `FEATURES`, and nothing else."""

import contextlib
import copy

import pytest
import torch.nn.functional as F
from torch import nn

pytest.importorskip("transformers")

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from ring_attention.hf.context import current_run
from ring_attention.hf.features import FEATURES
from ring_attention.hf.features.feature import LayerFeature
from ring_attention.nn import with_halo
from ring_attention.patching import wrap_method
from tiny_models import make_model, plain, step


class _TokenShift(nn.Module):
    """In place of an MLP, it mixes each token with the one before."""

    reach = 1

    def forward(self, x):
        return x + F.pad(x, (0, 0, self.reach, -self.reach))


def _shifts_in(model):
    return [module for module in model.modules() if isinstance(module, _TokenShift)]


def _shift_on_ring(shift, stock, x):
    run = current_run()
    return stock(x) if run is None else with_halo(stock, x, run.ring, shift.reach)


class _Shifts(LayerFeature):
    def applies(self, model):
        return bool(_shifts_in(model))

    def unsupported(self, model):
        if any(shift.reach < 0 for shift in _shifts_in(model)):
            return "its shifts look ahead"
        return None

    def install(self, model):
        super().install(model)
        for shift in _shifts_in(model):
            wrap_method(shift, "forward", _shift_on_ring)

    def check(self, model, run):
        if run.inputs.get("refused"):
            raise ValueError("The shifts refuse this call.")

    def around_forward(self, model, run, forward):
        outputs = super().around_forward(model, run, forward)
        outputs["shifts"] = len(_shifts_in(model))
        return outputs

    def before_attention(self, module, arguments, options):
        arguments["scale"] *= options.pop("indices", 1)  # Unless it is used, this one is refused.


@contextlib.contextmanager
def _listed(feature):
    FEATURES.append(feature)
    try:
        yield
    finally:
        FEATURES.remove(feature)


def _shifting_model():
    model = make_model().train()
    for layer in model.model.layers:
        layer.mlp = _TokenShift()
    return model


def _with_shifts():
    model, without, other = _shifting_model(), _shifting_model(), make_model()
    sharper = copy.deepcopy(model)
    for layer in sharper.model.layers:
        layer.self_attn.scaling *= 9
    expected, shard = step(model, plain()), hf.shard_batch(plain())
    hf.enable(without)
    with pytest.raises(ValueError, match="its _TokenShift gives other results on a shard"):
        step(without, shard)

    with _listed(_Shifts):
        hf.enable(nn.ModuleList([model, other]))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(mean_over_ranks(step(model, shard)), expected)
    assert_same(mean_over_ranks(step(model, shard | {"indices": 9})), step(sharper, plain()))
    assert model(**shard)["shifts"] == 2
    assert "shifts" not in other(**shard)
    with pytest.raises(ValueError, match="The shifts refuse"):
        model(**shard, refused=shard["ring"].rank == 1)


def test_a_listed_feature_makes_a_new_kind_of_layer_right(ranks):
    ranks.run(3, _with_shifts)


def test_a_feature_says_why_it_cannot_take_a_model():
    model = _shifting_model()
    model.model.layers[0].mlp.reach = -1
    with _listed(_Shifts), pytest.raises(ValueError, match="on a ring: its shifts look ahead"):
        hf.enable(model)
