"""All the constants of the cost model, other than the links' rates in `fabric`."""

from typing import NamedTuple

NODE_SIZE = 8  # The ranks of a node, where nothing says how many there are.
BACKWARD_WORK = 2.5  # The backward pass has five matrix products to the forward's two.


class Hardware(NamedTuple):
    """One GPU with its kernels, and the host that drives it. The defaults are an H100's."""

    forward_flops: float = 720e12  # A second, on whole tiles.
    backward_flops: float = 650e12
    multiprocessors: int = 132
    launch_seconds: float = 10e-6  # The GPU's, to start a launch and to drain it.
    edge_keys: int = 128  # Partly masked tiles cost each query that a launch serves so many keys.
    memory_rate: float = 2.5e12  # Bytes read or written a second, by copies, adds and casts.
    carry_rate: float = 5e12  # The same for the fp32 sums of a launch, which it partly hides.
    early_share: float = 1 / 3  # Of the backward work on own keys, this much runs first.
    host_pass_seconds: float = 300e-6
    host_exchange_seconds: float = 60e-6
    host_message_seconds: float = 10e-6  # For each message of an exchange after the first.
    host_launch_seconds: float = 25e-6
