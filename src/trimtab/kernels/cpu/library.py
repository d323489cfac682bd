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
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from trimtab import durable

SWITCH = "TRIMTAB_CPU_KERNELS"
_ARCHITECTURES = {"AVX512": "skylake-avx512", "AVX2": "haswell"}  # by torch's name for the CPU's vectors
_MATH = ("-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno")  # these follow CXX's own flags, and win
_WIDE = "-mprefer-vector-width=512"  # or clang splits each vector in two, and runs out of registers
_OWNING = "-mprfchw"  # a prefetch for writing takes the line from the other core's cache
_FLAGS = ("-O2", "-std=c++17", *_MATH, _WIDE, _OWNING, "-fno-exceptions", "-shared", "-fPIC")
_COMPILE_SECONDS = 120
_INDEX, _MATRIX = struct.Struct("q"), struct.Struct("6q")  # as in common.h
_ABSENT = bytes(_MATRIX.size)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Library:
    def __init__(self, code: bytes, folder: Path | None = None) -> None:
        """From a private copy: a process dies if a file that it has mapped is cut or, on NFS, replaced."""
        with tempfile.NamedTemporaryFile(prefix="trimtab-", suffix=".so", dir=folder) as file:
            file.write(code)
            file.flush()
            self._functions = ctypes.CDLL(file.name)
        in_torch = ctypes.CDLL(torch._C.__file__)
        self._functions.use_threads(in_torch.torch_parallel_for, in_torch.torch_get_num_threads)
        self._threads: int | None = None

    def threads(self) -> int:
        """How many to make working memory for."""
        return self._threads or torch.get_num_threads()

    def planned_for(self, threads: int | None) -> "Library":
        """A launcher plans for ranks that have only a share of its threads."""
        other = copy(self)
        other._threads = threads
        return other

    def call(self, name: str, *arguments: Any) -> None:
        """A tensor is passed as a Matrix, and a tuple as a struct. A plan's fake tensors only need allocating."""
        first = arguments[0]
        if isinstance(first[0] if isinstance(first, tuple) else first, FakeTensor):
            return
        getattr(self._functions, name)(*map(_packed, arguments))
        if self._functions.lacked_memory():
            raise MemoryError("a CPU kernel could not allocate its working memory")


def _packed(value: Any) -> Any:
    if (kind := type(value)) is tuple:
        return b"".join(map(_packed, value))
    if value is None:
        return _ABSENT
    if kind is int:
        return _INDEX.pack(value)
    if kind is float:
        return ctypes.c_float(value)
    shape, steps, address = value.shape, value.stride(), value.data_ptr()
    if len(steps) == 1:
        shape, steps = (1, *shape), (0, *steps)
    if not value.is_cpu or len(steps) != 2 or (not address and all(shape)):
        raise ValueError(f"C++ cannot read this {kind.__name__} of {list(value.shape)} on {value.device}")
    rows, columns = shape
    half = value.dtype is torch.bfloat16
    return _MATRIX.pack(address, half, rows, columns, steps[0], steps[1] if columns > 1 else 1)


def open_library() -> Library | str:
    """Or else why there is none, which is empty if none is expected."""
    architecture = _ARCHITECTURES.get(torch.backends.cpu.get_cpu_capability())
    if architecture is None or platform.system() != "Linux" or os.environ.get(SWITCH) == "0":
        return ""
    return _opened(os.environ.get("CXX") or "c++", architecture)


@cache  # so that a process builds and loads once, and its forks not at all
def _opened(compiler: str, architecture: str) -> Library | str:
    try:
        command = [*(shlex.split(compiler) or ["c++"]), *_FLAGS, f"-march={architecture}"]
    except ValueError as error:
        return f"CXX is not a command ({error})"
    kept = _place(command)
    with suppress(OSError, AttributeError):
        if kept and (code := _read(kept)):
            return _loaded(code, kept)
    if not shutil.which(command[0]):
        return f"there is no C++ compiler named {command[0]}"
    try:
        library = _loaded(code := _compiled(command), kept)
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        return f"{command[0]} failed: {next((line for line in lines if 'error' in line), error.returncode)}"
    except subprocess.TimeoutExpired:
        return f"{command[0]} did not finish in {_COMPILE_SECONDS} s"
    except (OSError, AttributeError) as error:  # the second is a function that the build lacks
        return str(error)
    if kept:
        with suppress(OSError):
            _keep(code, kept)
    return library


def _sources(*suffixes: str) -> list[Path]:
    return sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in suffixes)


def _compiled(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
        built = Path(folder, "kernels.so")
        subprocess.run(
            [*command, *_sources(".cpp"), "-o", built],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMPILE_SECONDS,
            check=True,
        )
        return built.read_bytes()


def _loaded(code: bytes, kept: Path | None) -> Library:
    try:
        return Library(code)
    except OSError:  # the temporary folder may be full, or mounted noexec
        if not kept:
            raise
        kept.parent.mkdir(parents=True, exist_ok=True)
        return Library(code, kept.parent)


def _place(command: list[str]) -> Path | None:
    """Where this command's build is kept. None for a user without a home."""
    # Not in TRIMTAB_CACHE, which people may share: whoever can write here can run code in a job.
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    for source in _sources(".h", ".cpp"):
        digest.update(source.read_bytes())
    return home / "trimtab" / "kernels" / f"{digest.hexdigest()[:32]}.so" if home.is_absolute() else None


def _read(kept: Path) -> bytes | None:
    """None if others could have written it, or if it is damaged: loading half a library kills the process."""
    with kept.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return None
        content = file.read()
    code, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _keep(code: bytes, kept: Path) -> None:
    """Whole or absent, even if several ranks do this at once."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with durable.replacing(kept) as draft:
        draft.write_bytes(code + hashlib.sha256(code).digest())
        draft.chmod(0o600)
