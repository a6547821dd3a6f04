"""Ranks that fall out of step: each result is right, or every rank raises."""

import _thread
import datetime
import functools
import random
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from oracle import check_ring, dense, draw, error
from ring_attention import LostPeerError, Ring, attention, decode
from ring_attention.checkpointing import keep_attention
from ring_attention.runtime import jobs
from ring_kernels import reference

N = 12


def _whole(seed):
    return draw(1, N, 2, 4, seed=seed, dtype=torch.float64)


@functools.cache
def _exact(seed):
    """The output and the three gradients of the sum of its squares."""
    leaves = [x.requires_grad_() for x in _whole(seed)]
    out, _ = dense(*leaves)
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)


def _attend(q, k, v, ring):
    return attention(q, k, v, ring=ring).square()


class Pass:
    """A forward pass on data of its own. It and its backward pass check their results."""

    def __init__(self, ring, seed, attend=_attend):
        self.leaves = [ring.shard(x).requires_grad_() for x in _whole(seed)]
        out, *self.grads = map(ring.shard, _exact(seed))
        self.out = attend(*self.leaves, ring)
        assert error(self.out, out.square()) < 1e-12

    def backward(self, retain_graph=False):
        for leaf in self.leaves:
            leaf.grad = None
        self.out.sum().backward(retain_graph=retain_graph)
        assert all(
            error(x.grad, ref) < 1e-12 for x, ref in zip(self.leaves, self.grads, strict=True)
        )


def _checkpointed(**options):
    return functools.partial(checkpoint, _attend, **options)


def _offloaded(*args):
    def lossy_for_integers(x):
        return x.clone() if x.is_floating_point() else torch.zeros_like(x)

    with torch.autograd.graph.saved_tensors_hooks(lossy_for_integers, torch.clone):
        return _attend(*args)


def _recompute_all():
    return create_selective_checkpoint_contexts([])


WAYS = {
    "plain": _attend,
    "offloaded": _offloaded,
    "reentrant": _checkpointed(use_reentrant=True),
    "non-reentrant": _checkpointed(use_reentrant=False),
    "selective": _checkpointed(use_reentrant=False, context_fn=_recompute_all),
    "keep": _checkpointed(use_reentrant=False, context_fn=keep_attention),
}
WAYS["nested"] = functools.partial(checkpoint, WAYS["reentrant"], use_reentrant=True)
COMPILED = ["compiled plain", "compiled non-reentrant", "compiled keep"]
AROUND_COMPILED = {"reentrant, around compiled": True, "non-reentrant, around compiled": False}


def _way(name):
    if name in WAYS:
        return WAYS[name]
    if name in AROUND_COMPILED:
        inner = _way("compiled plain")

        def layer(*args):
            out = inner(*args)
            return out * torch.ones_like(out)  # This is what sets off the recomputation.

        return functools.partial(checkpoint, layer, use_reentrant=AROUND_COMPILED[name])
    torch.compiler.reset()
    attend = WAYS[name.removeprefix("compiled ")]
    return torch.compile(lambda *args: attend(*args), fullgraph=True, backend="aot_eager")


def _in_own_order(items):
    return items[:: -1 if dist.get_rank() == 1 else 1]


def _opposite_backward_passes(name):
    attend, shared = _way(name), Ring(N)
    Pass(shared, 0, attend).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for rings in ((Ring(N), Ring(N)), (shared, shared)):
            passes = [Pass(ring, seed, attend) for seed, ring in enumerate(rings)]
            for one in _in_own_order(passes):
                with pytest.raises(ValueError, match=r"which forward pass|which Ring"):
                    one.backward()

            # The ranks can carry on together, here with the interleaving of a pipeline.
            passes = [Pass(ring, seed, attend) for seed, ring in enumerate(rings)]
            for seed in range(2, 5):
                passes.append(Pass(rings[seed % 2], seed, attend))
                passes.pop(seed % 2).backward()


@pytest.mark.parametrize("name", [*WAYS, *COMPILED, *AROUND_COMPILED])
def test_backward_passes_in_opposite_orders_raise_and_in_the_same_order_work(ranks, name):
    ranks.run(2, _opposite_backward_passes, name)


def _graphs_that_differ():
    """One rank runs compiled, or has one more operation, which then sets off the recomputation."""

    def scaled(q, k, v, ring):
        out = attention(q, k, v, ring=ring)
        return out * torch.ones_like(out) if ring.rank == 1 else out

    def recomputed(*args):
        return checkpoint(scaled, *args, use_reentrant=False).square()

    ring = Ring(N)
    for attend in (recomputed, _way("compiled plain") if ring.rank == 1 else _attend):
        Pass(ring, 0, attend).backward()


def test_ranks_whose_graphs_differ_around_attention_are_still_in_step(ranks):
    ranks.run(2, _graphs_that_differ)


def _opposite_unshards():
    ring = Ring(N)
    wholes = [ring.unshard(ring.shard(x).requires_grad_()) for x in _whole(0)[:2]]
    with pytest.raises(ValueError, match="which forward pass it belongs to"):
        _in_own_order(wholes)[0].sum().backward()
    with pytest.raises(ValueError, match="which Ring"):
        _in_own_order([ring, Ring(N)])[0].unshard(ring.positions, 0)
    compiled = torch.compile(lambda x: ring.unshard(x + 1, 0) - 1, backend="aot_eager")
    assert torch.equal(compiled(ring.positions), torch.arange(N))


def test_unshard_names_its_ring_and_its_forward_pass(ranks):
    ranks.run(2, _opposite_unshards)


def _dropped_batch():
    with torch.no_grad():
        first, second = Ring(N), Ring(N)
        Pass(first, seed=0)
        message = r"which Ring they use \(the one of call \d+ on rank 0; a new one on rank 1\)"
        with pytest.raises(ValueError, match=message):
            Pass(second, seed=2) if dist.get_rank() == 1 else Pass(first, seed=1)
        for seed in (2, 3):
            Pass(second, seed)


def test_a_rank_that_drops_a_batch_between_two_layers(ranks):
    ranks.run(2, _dropped_batch)


def _other_keys():
    ring, kv_rings, tensors = Ring(N), [Ring(N), Ring(N)], draw(n=N // 2)
    for kv_ring in kv_rings:
        attention(*tensors, ring=ring, kv_ring=kv_ring)
    with pytest.raises(ValueError, match="which Ring"):
        attention(*tensors, ring=ring, kv_ring=_in_own_order(kv_rings)[0])


def test_the_keys_ring_counts_too(ranks):
    ranks.run(2, _other_keys)


def _spare_rings():
    spares = []
    for seed in range(3):
        spares += [Ring(N) for _ in range(dist.get_rank())]
        for spare in spares:
            spare.shard(torch.arange(N), 0)
        Pass(Ring(N), seed).backward()


def test_ranks_may_make_different_numbers_of_rings(ranks):
    ranks.run(2, _spare_rings)


def _one_rank_forgets():
    ring = Ring(N)
    for seed in range(3):
        one = Pass(ring, seed)
        if ring.rank == seed % 2:
            ring._sharding.jobs, ring._sharding.plans = jobs.Cache(), jobs.Cache()
        one.backward()


def test_one_rank_may_plan_while_another_finds_its_job(ranks):
    ranks.run(2, _one_rank_forgets)


def _own_group():
    """A group that the test may ruin. The first pass imports much, and must not time out."""
    Pass(Ring(N), 0).backward()
    dist.barrier()
    return dist.new_group(timeout=datetime.timedelta(seconds=4))


def _failing(owner, name, call, kind):
    """A patch under which rank 1's `owner.name` raises `kind` in its `call`-th call."""
    original, calls = getattr(owner, name), iter(range(1, 100))

    def replacement(*args, **kwargs):
        if next(calls) == call:
            raise kind("injected")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, replacement) if dist.get_rank() == 1 else nullcontext()


# What fails, in which of its calls, and while what runs.
FAILURES = {
    "the first kernel": (reference, "forward", 1, torch.OutOfMemoryError, "forward"),
    "the second kernel": (reference, "forward", 2, torch.OutOfMemoryError, "forward"),
    "a backward kernel": (reference.Backward, "step", 1, KeyboardInterrupt, "backward"),
    "planning": (jobs, "prepare", 1, MemoryError, "new ring"),
    "decode": (reference, "forward", 1, torch.OutOfMemoryError, "decode"),
    "unshard": (torch, "empty_like", 1, torch.OutOfMemoryError, "unshard"),
}


def _fails_inside(name, check):
    *fault, kind, running = FAILURES[name]
    group = _own_group()
    ring = Ring(N, group, check=check, strategy="ring")
    earlier = Pass(ring, 0)
    calls = {
        "forward": lambda: Pass(ring, 1),
        "backward": lambda: earlier.backward(retain_graph=True),
        "new ring": lambda: Pass(Ring(N, group, check=check), 1),
        "decode": lambda: decode(*draw(n=1, m=3), group=group, check=check),
        "unshard": lambda: ring.unshard(ring.positions, 0),
    }
    expected = kind if ring.rank == 1 else LostPeerError
    try:
        with _failing(*fault, kind):
            calls[running]()
        assert ring.rank == 0  # It had all that it needed, and its result was right.
    except expected:
        pass
    for call in calls.values():
        with pytest.raises(LostPeerError, match="injected" if ring.rank == 1 else None):
            call()
    dist.barrier()
    check_ring(Ring(N), *draw(n=N))  # Other groups are not touched.


@pytest.mark.parametrize(
    ("name", "check"), [*((name, True) for name in FAILURES), ("the second kernel", False)]
)
def test_a_rank_that_fails_inside_a_pass_cannot_slip_back_in(ranks, name, check):
    ranks.run(2, _fails_inside, name, check)


def test_without_peers_a_failed_call_can_be_repeated():
    ring = Ring(N)
    for _ in range(2):
        failure = mock.patch.object(reference, "forward", side_effect=torch.OutOfMemoryError)
        with failure, pytest.raises(torch.OutOfMemoryError):
            Pass(ring, 0)
        Pass(ring, 0).backward()


def _in_threads(names, work, order):
    """What `work(index)` raises in each of the threads `names`, which call in this `order`."""
    turns, raised = [threading.Event() for _ in names], [None] * len(names)

    def run(index):
        turns[index].wait()
        try:
            work(index)
        except Exception as exception:
            raised[index] = exception

    threads = [threading.Thread(target=run, args=(i,), name=x) for i, x in enumerate(names)]
    for thread in threads:
        thread.start()
    for index in order:
        turns[index].set()
        threads[index].join()
    return raised


def _named_threads():
    ring, names = Ring(N, _own_group()), ["train", "evaluate"]
    raised = _in_threads(names, lambda seed: Pass(ring, seed), _in_own_order([0, 1]))
    assert all("disagree on the calling thread" in str(exception) for exception in raised)
    assert _in_threads(names, lambda seed: Pass(ring, seed).backward(), [0, 1]) == [None, None]


def _unnamed_threads(used_before):
    group = _own_group()
    rings, order = [Ring(N, group), Ring(N, group)], _in_own_order([0, 1])
    for ring in rings * used_before:
        Pass(ring, 0)
    raised = _in_threads([None, None], lambda seed: Pass(rings[seed], seed), order)
    first, second = (raised[index] for index in order)
    assert "which Ring" in str(first) or not used_before
    assert "may have mixed up earlier ones" in str(second)
    with pytest.raises(LostPeerError, match="Two threads named like"):
        Pass(Ring(N, group), 0)


def test_two_named_threads_on_one_group_in_opposite_orders(ranks):
    ranks.run(2, _named_threads)


@pytest.mark.parametrize("used_before", [True, False])
def test_two_threads_that_cannot_be_told_apart_are_refused(ranks, used_before):
    ranks.run(2, _unnamed_threads, used_before)


def _threads_that_are_in_step():
    group, other = _own_group(), _own_group()
    ring = Ring(N, group)
    for seed in range(3):  # One thread after another, whose numbers differ by rank.
        name = f"Thread-{seed + 7 * ring.rank}"
        assert _in_threads([name], lambda _, seed=seed: Pass(ring, seed), [0]) == [None]

    def work(group):
        for seed in range(3):
            Pass(Ring(N, group), seed).backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, _in_own_order([group, other])))


def test_threads_may_follow_each_other_or_have_a_group_each(ranks):
    ranks.run(2, _threads_that_are_in_step)


def _in_foreign_thread(work):
    """`work()` in a thread that `threading` did not start, as autograd's and C++ servers' are."""
    result = Future()

    def run():
        try:
            result.set_result(work())
        except Exception as exception:
            result.set_exception(exception)

    _thread.start_new_thread(run, ())
    return result.result()


def _recomputed_on_another_thread():
    ring = Ring(N, _own_group())

    def step():
        for name in ("reentrant", "non-reentrant"):
            _in_foreign_thread(Pass(ring, 0, WAYS[name]).backward)
        with pytest.raises(RuntimeError, match="Two threads named like"):
            _in_foreign_thread(lambda: Pass(ring, 1))

    _in_foreign_thread(step)


def test_autograds_own_thread_is_no_rival_of_the_calling_one(ranks):
    ranks.run(2, _recomputed_on_another_thread)


class Action(NamedTuple):
    kind: str
    batch: int
    layer: int


def _scripts(generator, size):
    """Each rank's actions: a pipeline over three batches, of which one rank garbles its copy."""
    script = []
    for batch in range(4):
        if batch < 3:
            script += [Action("forward", batch, layer) for layer in range(2)]
            script.append(Action(generator.choice(["unshard", "decode", "bad"]), batch, 2))
        if batch > 0:
            script += [Action("backward", batch - 1, layer) for layer in (1, 0)]
    garbled = list(script)
    for _ in range(generator.randint(1, 3)):
        here, there = generator.sample(range(len(garbled)), 2)
        change = generator.choice(["skip", "repeat", "reorder", "reorder"])
        if change == "skip":
            garbled.append(garbled.pop(here))
        elif change == "repeat":
            garbled.insert(there, garbled[here])
        else:  # Actions of one kind are the hardest to tell apart.
            there = generator.choice(
                [i for i, x in enumerate(garbled) if x.kind == garbled[here].kind]
            )
            garbled[here], garbled[there] = garbled[there], garbled[here]
    odd_rank = generator.randrange(size)
    return [garbled[: len(script)] if rank == odd_rank else script for rank in range(size)]


def _act(action, ring, passes):
    seed = 3 * action.batch + action.layer
    if action.kind == "forward":
        passes[seed] = Pass(ring, seed)
    elif action.kind == "backward" and seed in passes:
        passes[seed].backward(retain_graph=True)
    elif action.kind == "unshard":
        whole = _whole(seed)[0]
        assert torch.equal(ring.unshard(ring.shard(whole)), whole)
    elif action.kind == "decode":
        q, k, v = _whole(seed)
        assert error(decode(q, ring.shard(k), ring.shard(v)), _exact(seed)[0]) < 1e-12
    else:
        attention(*_whole(seed), ring=ring)


def _in_the_gap(actions, used):
    """Whether docs/attention.md says that the ranks cannot tell these actions apart."""
    kinds, batches = {x.kind for x in actions}, {x.batch for x in actions}
    if len(kinds) > 1 or kinds & {"backward", "bad"}:
        return False
    return kinds == {"decode"} or len(batches) == 1 or not batches & used


def _follow_scripts(seeds):
    counts = Counter()
    for seed in seeds:
        rings, passes, used = [Ring(N) for _ in range(3)], {}, set()
        for actions in zip(*_scripts(random.Random(seed), dist.get_world_size()), strict=True):
            own, same = actions[dist.get_rank()], len(set(actions)) == 1
            if not same and _in_the_gap(actions, used):
                continue
            orphan = own.kind == "backward" and 3 * own.batch + own.layer not in passes
            if same and own.kind != "bad" and not orphan:
                _act(own, rings[own.batch], passes)
                used |= set() if own.kind == "decode" else {own.batch}
                counts["right"] += 1
            else:
                with pytest.raises(ValueError, match=r"disagree|q has 12 tokens") as raised:
                    _act(own, rings[own.batch], passes)
                for words in ("which Ring", "it belongs to"):
                    counts[words] += words in str(raised.value) and "what to" not in str(
                        raised.value
                    )
    return counts


def test_ranks_that_skip_repeat_and_reorder_calls_are_right_or_all_raise(ranks):
    for counts in ranks.run(3, _follow_scripts, range(40)):
        assert min(counts["right"], counts["which Ring"], counts["it belongs to"]) >= 5, counts
