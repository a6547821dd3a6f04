"""From the options of a call to its kernels and transfers, forward and backward."""
