"""Where plans and jobs are kept between calls."""

from collections.abc import Hashable
from typing import Any

_ENTRIES = 64


class Cache:
    """Values by key. The oldest makes room for a new one."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable) -> Any:
        """The value under `key`, or `None`."""
        return self._values.get(key)

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Keep `value`, which holds on to about `nbytes` bytes."""
        if len(self._values) >= _ENTRIES:
            self._values.pop(next(iter(self._values)), None)
        self._values[key] = value
