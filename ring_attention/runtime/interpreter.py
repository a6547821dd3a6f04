"""Runs the program of a pass, forward or backward."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from ring_attention import torch_internals
from ring_attention.planning.program import (
    Add,
    AwaitCheck,
    AwaitExchange,
    Finish,
    Join,
    Launch,
    Mark,
    Pack,
    Post,
    Program,
    Sum,
    Zero,
)
from ring_attention.runtime.carriers import GroupCarrier, PeerCarrier
from ring_attention.runtime.modifiers import Modifying
from ring_attention.runtime.workspace import KeyGradients, Keys
from ring_attention.transport import LostPeerError
from ring_kernels.contract import Block

_NOTHING = nullcontext()


RunLaunch = Callable[[Launch, Block, KeyGradients | None], None]
RunFinish = Callable[[range, KeyGradients | None], None]


def run(
    program: Program,
    own: Keys,
    carrier: GroupCarrier | PeerCarrier,
    launch: RunLaunch,
    finish: RunFinish | None = None,
    modifying: Modifying | None = None,
) -> None:
    """Queue all of `program` on the current stream. On a GPU, only the ranks' check blocks."""
    space, profiling, step = carrier.space, torch_internals.profiler_is_on(), 0
    try:
        for step, instructions in program.turns:
            with _label(program, step) if profiling else _NOTHING:
                for instruction in instructions:
                    match instruction:
                        case Launch(keys, band, spare_sms, _, sums, _, borrowed_sms):
                            read = own.cut(keys) if isinstance(keys, range) else space.keys(keys)
                            block = Block(*read, band, spare_sms, borrowed_sms=borrowed_sms)
                            if modifying is not None:
                                block = modifying.apply(block, step, keys)
                            into = None if sums is None else space.gradients(sums)
                            launch(instruction, block, into)
                        case Post():
                            wait = carrier.post(instruction)
                        case AwaitExchange():
                            wait()
                        case Add(source, target):
                            space.sums(target).add_(space.sums(source))
                        case Sum(source, target):
                            messages = space.sums(source).view(source.rows // target.rows, -1)
                            torch.sum(messages, 0, out=space.sums(target))
                        case Zero(target):
                            space.sums(target).zero_()
                        case Finish(keys, sums):
                            assert finish is not None
                            finish(keys, None if sums is None else space.gradients(sums))
                        case Pack(keys, target):
                            space.pack(own.cut(keys), target)
                        case Join(sources, target):
                            torch.cat([space.bytes(x) for x in sources], out=space.bytes(target))
                        case Mark():
                            carrier.mark()
                        case AwaitCheck():
                            carrier.await_check()
    except LostPeerError as error:
        if isinstance(instruction, AwaitCheck):  # Its error already says where it happened.
            raise
        where = f"At step {step} of the {program.direction} pass"
        raise LostPeerError(f"{where}: {error}") from error.__cause__


def _label(program: Program, step: int) -> AbstractContextManager[object]:
    return torch.profiler.record_function(f"ring_attention {program.direction} step {step}")
