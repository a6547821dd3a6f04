"""Selections under checkpointing, the compiler, and PyTorch's checks of an operator."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ring_attention import Latent, Ring, Selection, attention, checkpointing
from ring_attention.runtime.sparse import operators
from ring_kernels import sparse_reference
from sparse_cases import assert_layer_is_right, draw_layer, layer_results, sparse_layer
from support.stand_ins import run_threads

LAYER = draw_layer(20, dtype=torch.float64)
CHECKPOINTS = {
    "plain": partial(checkpoint, use_reentrant=False),
    "kept": partial(checkpoint, use_reentrant=False, context_fn=checkpointing.keep_attention),
    "offloaded": checkpointing.offloaded,
}


@pytest.mark.parametrize(("name", "passes"), [("plain", 2), ("kept", 1), ("offloaded", 1)])
def test_a_checkpoint_that_keeps_attention_keeps_the_selection(name, passes):
    def on_rank(transport):
        ring = Ring(20, transport)
        function = partial(sparse_layer, top_k=4, ring=ring)
        return layer_results(lambda x: CHECKPOINTS[name](function, x), LAYER, ring)

    with (
        mock.patch.object(sparse_reference, "select", wraps=sparse_reference.select) as select,
        mock.patch.object(sparse_reference, "forward", wraps=sparse_reference.forward) as forward,
    ):
        found, _ = run_threads(2, on_rank)
    assert select.call_count == forward.call_count == 2 * passes
    assert_layer_is_right(found, LAYER, 4)


def _compiled_on_a_ring():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(sparse_layer, backend=backend, fullgraph=True)
    for n, layout in ((20, "zigzag"), (20, "striped"), (24, "zigzag"), (28, "contiguous")):
        ring, layer = Ring(n, layout=layout), draw_layer(n, dtype=torch.float64)
        found = layer_results(partial(compiled, top_k=3, block=2, ring=ring), layer, ring)
        assert_layer_is_right(found, layer, 3, 2)
    assert len(graphs) == 2  # The second takes any length.


def test_a_new_ring_needs_no_new_graph(ranks):
    ranks.run(2, _compiled_on_a_ring)


@pytest.mark.parametrize("name", ["select", "forward", "backward"])
def test_the_operators_declare_what_they_do(name):
    operator = getattr(operators, name)
    with mock.patch.object(operators, name, wraps=operator) as called:
        layer_results(partial(sparse_layer, top_k=4), draw_layer(9, dtype=torch.bfloat16))
    arguments = [x.detach() if torch.is_tensor(x) else x for x in called.call_args.args]
    torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_second_derivative_is_refused():
    k = LAYER["k"].clone().requires_grad_()
    out = attention(k, k, Latent(3), selected=Selection(torch.arange(3).expand(2, 20, 1, 3)))
    (grad,) = torch.autograd.grad(out.sum(), k, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()
