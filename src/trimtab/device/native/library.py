"""Compiling the C++ files beside this one, and calling them with tensors."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

SWITCH = "TRIMTAB_CPU_KERNELS"
_ARCHITECTURES = {"AVX512": "skylake-avx512", "AVX2": "haswell"}  # by torch's name for the CPU's vectors
_FLAGS = ("-O2", "-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-shared", "-fPIC")
_COMPILE_SECONDS = 120
_MATRIX = struct.Struct("6q")


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        in_torch = ctypes.CDLL(torch._C.__file__)
        self._functions.use_threads(in_torch.torch_parallel_for, in_torch.torch_get_num_threads)

    def call(self, name: str, *arguments: Any) -> None:
        """A tensor is passed as a Matrix, and a tuple as a struct. A plan's fake tensors only need allocating."""
        first = arguments[0]
        if isinstance(first[0] if isinstance(first, tuple) else first, FakeTensor):
            return
        getattr(self._functions, name)(
            *(ctypes.c_float(each) if isinstance(each, float) else _packed(each) for each in arguments)
        )
        if self._functions.lacked_memory():
            raise MemoryError("a CPU kernel could not allocate its working memory")


def _packed(value: Any) -> bytes:
    if (kind := type(value)) is tuple:
        return b"".join(map(_packed, value))
    if value is None:
        return bytes(_MATRIX.size)
    if kind is int:
        return struct.pack("q", value)
    (rows, columns), (row_step, column_step) = (1, *value.shape)[-2:], (0, *value.stride())[-2:]
    address = value.data_ptr()
    assert value.is_cpu and value.ndim <= 2 and (address or not rows * columns), "C++ cannot read this tensor"
    half = value.dtype == torch.bfloat16
    return _MATRIX.pack(address, half, rows, columns, row_step, column_step if columns > 1 else 1)


def open_library() -> Library | str:
    """Or else why there is none, which is empty if none is expected."""
    architecture = _ARCHITECTURES.get(torch.backends.cpu.get_cpu_capability())
    if architecture is None or platform.system() != "Linux" or os.environ.get(SWITCH) == "0":
        return ""
    return _opened(os.environ.get("CXX") or "c++", architecture)


@cache  # a process can load a library only once
def _opened(compiler: str, architecture: str) -> Library | str:
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".h", ".cpp"))
    command = [*shlex.split(compiler), *_FLAGS, f"-march={architecture}"]
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    for source in sources:
        digest.update(source.read_bytes())
    # Not in TRIMTAB_CACHE, which people may share: whoever can write here can run code in a job.
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    kept = Path(home, "trimtab", "kernels", f"{digest.hexdigest()[:32]}.so")
    with suppress(OSError):
        if (status := kept.stat()).st_uid == os.geteuid() and not status.st_mode & 0o022:
            return Library(kept)
    if not shutil.which(command[0]):
        return f"there is no C++ compiler named {command[0]}"
    try:
        with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
            built = Path(folder, kept.name)
            command += [*(str(source) for source in sources if source.suffix == ".cpp"), "-o", str(built)]
            subprocess.run(command, capture_output=True, timeout=_COMPILE_SECONDS, check=True)
            with suppress(OSError):
                _keep(built, kept)
                return Library(kept)
            return Library(built)
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        return f"{command[0]} failed: {next((line for line in lines if 'error' in line), error.returncode)}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)


def _keep(built: Path, kept: Path) -> None:
    """Whole or absent, even if several ranks do this at once."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as drafts:
        draft = Path(drafts, kept.name)
        with draft.open("wb") as file:
            file.write(built.read_bytes())
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(0o700)
        draft.replace(kept)
