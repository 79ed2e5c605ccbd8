"""NVIDIA's run-time compiler, from its wheel. It needs no driver."""

import ctypes
import functools
import importlib.metadata


@functools.cache
def library():
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    paths = {file.name: str(file.locate()) for file in files}
    ctypes.CDLL(next(path for name, path in paths.items() if "builtins.so" in name))
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def compile_to_binary(source, options):
    """The compiler's log. It fails unless machine code comes out."""
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"k.cu", 0, None, None
    )
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0 and size.value, log.value.decode()[:3000]
    return log.value.decode()
