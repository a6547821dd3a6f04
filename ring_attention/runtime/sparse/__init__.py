"""Selecting keys and attending to a selection, on one device and on a ring."""
