"""NVIDIA's Python bindings, which may be missing.

The backend imports without them, so that it can still say whether it would apply to a call.
"""

from typing import Any

driver: Any = None
nvrtc: Any = None
import_error: ImportError | None = None
try:
    from cuda.bindings import driver as _driver
    from cuda.bindings import nvrtc as _nvrtc

    driver, nvrtc = _driver, _nvrtc
except ImportError as error:
    import_error = error
