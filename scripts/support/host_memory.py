"""The memory of this process, on Linux."""

import resource
from pathlib import Path


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak_resident_bytes() -> int:
    """The most since the process began. It never falls."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
