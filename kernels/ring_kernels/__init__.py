"""Attention kernels that fold one block of keys into accumulators. See `contract`."""
