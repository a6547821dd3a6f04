"""Runs the program of a pass, forward or backward, on any network."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ring_attention import torch_internals
from ring_attention.planning.program import (
    Add,
    AwaitCheck,
    AwaitExchange,
    CopyRows,
    Finish,
    FinishQueries,
    Launch,
    Mark,
    Pack,
    Post,
    Program,
    Round,
    StartQueries,
    SumRows,
    Zero,
)
from ring_attention.runtime.modifiers import Modifying
from ring_attention.runtime.workspace import Keys, Views, cut_rows
from ring_attention.transport import LostPeerError
from ring_attention.transport.base import Workspace
from ring_attention.transport.check.agreement import Wait
from ring_kernels.contract import Backend, Block, Rows

_NOTHING = nullcontext()


class Kernels:
    """What a pass does at its launches. Only the backward pass has the other members."""

    gradients: Rows  # dK and dV of own keys.

    def launch(self, launch: Launch, block: Block, sums: Rows | None) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


def run(
    program: Program,
    own: Keys,
    workspace: Workspace,
    backend: Backend,
    kernels: Kernels,
    modifying: Modifying | None,
) -> None:
    """Queue all of `program` on the current stream. On a GPU, only the ranks' check blocks."""
    (batch, _, _, d), dv = own.k.shape, own.v.shape[3]
    views: Views = workspace.memory.view(Views, Views, program.offsets, own.k.dtype, batch, d, dv)
    profiling, step, waits = torch_internals.profiler_is_on(), 0, dict[int, Wait]()
    try:
        for step, instructions in program.turns:
            with _label(program, step) if profiling else _NOTHING:
                for instruction in instructions:
                    match instruction:
                        case CopyRows():
                            _copy_rows(instruction, own, views, backend)
                        case Launch(sums=sums):
                            block = _block(instruction, own, views, modifying)
                            kernels.launch(instruction, block, sums and views.rows(sums))
                        case Post(exchange):
                            waits[exchange] = workspace.post(exchange)
                        case AwaitExchange(exchange):
                            waits.pop(exchange)()
                        case SumRows(source, target, table, carry):
                            if isinstance(target, range):
                                into = cut_rows(*kernels.gradients, 2, target)
                            else:
                                into = views.rows(target)
                            carried = carry and views.rows(carry)
                            backend.sum_rows(views.rows(source), into, table, carried)
                        case AwaitCheck():
                            workspace.await_check()
                        case StartQueries():
                            kernels.start()
                        case FinishQueries():
                            kernels.finish()
                        case Add(source, target):
                            views.numbers(target).add_(views.numbers(source))
                        case Round(source, target):
                            views.numbers(target).copy_(views.numbers(source))
                        case Zero(target):
                            views.numbers(target).zero_()
                        case Finish(keys, sums):
                            _finish(
                                cut_rows(*kernels.gradients, 1, keys), sums and views.rows(sums)
                            )
                        case Pack(keys, target):
                            k, v, mask = own.cut(keys)
                            torch.cat([k, v], dim=3, out=views.numbers(target))
                            if mask is not None:
                                views.mask(target).copy_(mask)
                        case Mark():
                            workspace.mark()
    except LostPeerError as error:
        if isinstance(instruction, AwaitCheck):  # Its error already says where it happened.
            raise
        where = f"At step {step} of the {program.direction} pass"
        raise LostPeerError(f"{where}: {error}") from error.__cause__


def _block(launch: Launch, own: Keys, views: Views, modifying: Modifying | None) -> Block:
    keys = launch.keys
    if isinstance(keys, range):
        k, v, mask = own.cut(keys)
    else:
        (k, v), mask = views.rows(keys), None if own.mask is None else views.mask(keys)
    block = Block(k, v, mask, launch.band, launch.spare_sms, heads=launch.heads)
    return block if modifying is None else modifying.apply(block, launch)


def _copy_rows(copy: CopyRows, own: Keys, views: Views, backend: Backend) -> None:
    source, target, table = copy
    rows = cut_rows(own.k, own.v, 2, source) if isinstance(source, range) else views.rows(source)
    backend.sum_rows(rows, views.rows(target), table, None)
    if own.mask is not None and target.row.holds == "keys":
        mask = own.mask if isinstance(source, range) else views.mask(source)
        targets, sources = table.on(mask.device).long()
        views.mask(target).index_copy_(1, targets, mask.index_select(1, sources))


def _finish(gradients: Rows, sums: Rows | None) -> None:
    for index, x in enumerate(gradients):
        if sums is None:
            x.zero_()
        else:
            x.copy_(sums[index])


def _label(program: Program, step: int) -> AbstractContextManager[object]:
    return torch.profiler.record_function(f"ring_attention {program.direction} step {step}")
