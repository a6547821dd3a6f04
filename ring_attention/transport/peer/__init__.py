"""Transfers between the GPUs of a node on their copy engines, which take no multiprocessor."""
