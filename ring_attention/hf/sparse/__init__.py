"""Sparse attention layers. `features/sparse.py` installs them."""
