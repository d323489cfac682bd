"""Changes to files that a crash or a power cut leaves either whole or undone."""

import os
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

SCRAP = ".scrap"  # ends the name of whatever is half written or half removed


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
        commit(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{SCRAP}")


def commit(draft: Path, path: Path) -> None:
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def commit_folder(draft: Path, folder: Path) -> None:
    """A folder that is there already is deleted last, since that takes long and may be cut short."""
    old = _set_aside(folder) if folder.exists() else None
    commit(draft, folder)
    if old:
        shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    shutil.rmtree(_set_aside(folder), ignore_errors=True)


def _set_aside(folder: Path) -> Path:
    scrap = folder.with_name(f".{folder.name}.old{SCRAP}")
    shutil.rmtree(scrap, ignore_errors=True)  # what a crash left of an earlier one
    return folder.rename(scrap)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk, and make the next read come from there."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError) if path.is_dir() else nullcontext():  # some file systems cannot flush a folder
            os.fsync(descriptor)
        with suppress(AttributeError, OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
