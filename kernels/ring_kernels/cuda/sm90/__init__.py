"""The kernels for Hopper, on `wgmma` and TMA."""
