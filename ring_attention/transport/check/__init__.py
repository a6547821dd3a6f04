"""The ranks' check: making sure, between the hosts, that all ranks make the same call."""
