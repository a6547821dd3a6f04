"""The NVRTC of PyTorch's CUDA 12.6 build, which `make test` installs in a folder of its own.

Among the environment's packages, PyTorch would load it in place of its own. `cuda-bindings` can
drive only one NVRTC in a process, so this calls the other through ctypes.
"""

import ctypes
import functools
import sys
from pathlib import Path

import pytest


class Nvrtc:
    """The functions that `compiler.py` uses, with the signatures of `cuda.bindings.nvrtc`."""

    def __init__(self, folder):
        [builtins] = folder.glob("libnvrtc-builtins.so.*")
        self._builtins = ctypes.CDLL(builtins)  # NVRTC asks for it by its bare name.
        self._library = ctypes.CDLL(folder / "libnvrtc.so.12")

    def nvrtcVersion(self):
        major, minor = ctypes.c_int(), ctypes.c_int()
        status = self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return status, major.value, minor.value

    def nvrtcCreateProgram(self, source, name, count, headers, names):
        program = ctypes.c_void_p()
        arguments = ctypes.byref(program), source, name, count, _strings(headers), _strings(names)
        return self._library.nvrtcCreateProgram(*arguments), program

    def nvrtcCompileProgram(self, program, count, options):
        return (self._library.nvrtcCompileProgram(program, count, _strings(options)),)

    def nvrtcDestroyProgram(self, program):
        self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def __getattr__(self, name):
        """The getters of the log and the binary, and of their sizes."""
        function = getattr(self._library, name)

        def get_size(program):
            size = ctypes.c_size_t()
            return function(program, ctypes.byref(size)), size.value

        def get(program, buffer):
            return (function(program, (ctypes.c_char * len(buffer)).from_buffer(buffer)),)

        return get_size if name.endswith("Size") else get


def _strings(items):
    return (ctypes.c_char_p * len(items))(*items)


@functools.cache
def oldest_nvrtc():
    folder = Path(sys.prefix, "oldest-nvrtc/nvidia/cuda_nvrtc/lib")
    if not folder.is_dir():
        pytest.skip("needs the NVRTC that `make test` installs")
    return Nvrtc(folder)
