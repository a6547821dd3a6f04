"""All the constants of the cost model, other than the links' rates in `fabric`."""

from typing import NamedTuple

NODE_SIZE = 8  # The ranks of a node, where nothing says how many there are.
BACKWARD_WORK = 2.5  # The backward pass has five matrix products to the forward's two.
TRANSFER_MARGIN = 2  # SMs stay spare for this many times a transfer's modelled time.
# One more launch must save so many seconds, and this share of its kernel for the sums it carries.
_LEAST_SAVING, _LEAST_SAVED_SHARE = 100e-6, 0.015


class Hardware(NamedTuple):
    """One GPU with its kernels, and the host that drives it. The defaults are an H100's.

    The host's are those of a sandboxed cloud machine, on which Python and system calls are slow.
    """

    forward_flops: float = 720e12  # A second, on whole tiles.
    backward_flops: float = 650e12
    multiprocessors: int = 132
    launch_seconds: float = 10e-6  # The GPU's, to start a launch and to drain it.
    edge_keys: int = 128  # Partly masked tiles cost each query that a launch serves so many keys.
    memory_rate: float = 2.5e12  # Bytes read or written a second, by copies, adds and casts.
    carry_rate: float = 5e12  # The same for the fp32 sums of a launch, which it partly hides.
    early_share: float = 1 / 3  # Of the backward work on own keys, this much runs first.
    batch_seconds: float = (
        120e-6  # Gradients that travel this long are worth a launch of their own.
    )
    most_batches: int = 4
    host_pass_seconds: float = 860e-6  # With autograd and the ranks' check.
    host_exchange_seconds: float = 90e-6
    host_message_seconds: float = 33e-6  # For each message of an exchange after the first.
    host_crossing_seconds: float = 35e-6  # For an exchange through peer memory,
    host_copy_seconds: float = 10e-6  # and for each message that it sends.
    host_trade_seconds: float = 390e-6  # For an all-to-all, with its packing and unpacking.
    host_launch_seconds: float = 60e-6

    def pair_seconds(self, pair_flops: int, direction: str) -> float:
        """The time of a visible pair, whose forward pass has `pair_flops`, on all the SMs."""
        if direction == "forward":
            return pair_flops / self.forward_flops
        return BACKWARD_WORK * pair_flops / self.backward_flops

    def batches(self, transfer: float) -> int:
        """In how many batches gradients leave, whose `transfer` takes so many seconds."""
        return min(max(int(transfer / self.batch_seconds), 1), self.most_batches)

    def share_left(self, transfer: float) -> float:
        """The share of such a `transfer` that own keys should hide. Peers' batches add to it."""
        return 1 / min(self.batches(transfer), 2)

    def work_beside(self, kernels: float, transfer: float, blocks: int) -> float:
        """How many of a step's `kernels` seconds leave `blocks` SMs to a `transfer` of seconds.

        NCCL gives the largest messages the most SMs, and those are the ones that the kernels
        outlast by far. There, the rest of the work is a launch of its own, on all the SMs.
        """
        spared = blocks / self.multiprocessors
        needed = TRANSFER_MARGIN * transfer * (1 - spared)
        saving = (kernels - needed) * spared / (1 - spared)
        return needed if saving > max(_LEAST_SAVING, _LEAST_SAVED_SHARE * kernels) else kernels
