"""The kernels for Ampere, Ada and RTX Blackwell, on `mma.sync`, `ldmatrix` and `cp.async`."""
