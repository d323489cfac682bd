"""Rows that are given in Python become a file named after its content, so that a job is always plain YAML."""

import base64
import datetime
import decimal
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from trimtab.config.cache import cache_folder, unwritable_cache
from trimtab.errors import InputError


def as_paths(value: Any) -> list[Any]:
    """One source or a list of them, with each `datasets.Dataset` and each list of rows stored."""
    is_list = isinstance(value, list | tuple) and not _is_rows(value)
    return [_as_path(source) for source in (value if is_list else [value])]


def _is_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(row, Mapping) and not _is_splits(row) for row in value
    )


def _is_splits(value: Any) -> bool:
    return isinstance(value, Mapping) and any(hasattr(split, "features") for split in value.values())


def _as_path(source: Any) -> Any:
    if _is_splits(source):
        raise InputError(
            f"The data has the splits {', '.join(source)}. Give one, as in data[{next(iter(source))!r}]."
        )
    if hasattr(source, "features") and hasattr(source, "with_format"):
        if not isinstance(source, Sized):
            raise InputError("A streamed data set may never end. Give a list of its rows, or a Dataset.")
        return _store(_without_filler(row, source.features) for row in source)  # type: ignore[attr-defined]
    return _store(source) if _is_rows(source) else source


def _without_filler(value: Any, feature: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_filler(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: _without_filler(v, feature.get(k)) for k, v in value.items() if v is not None}
    return value


def _store(rows: Iterable[Any]) -> str:
    folder, digest = cache_folder() / "rows", hashlib.sha256()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, "rows.jsonl")
            with draft.open("wb") as file:
                for number, row in enumerate(rows, 1):
                    digest.update(line := _line(row, number))
                    file.write(line)
            path = folder / digest.hexdigest()[:32] / draft.name
            path.parent.mkdir(exist_ok=True)
            return str(draft.replace(path))
    except OSError as error:
        raise unwritable_cache(error) from None


def _line(row: Any, number: int) -> bytes:
    try:
        return json.dumps(row, default=_plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"Row {number} of the data is not text, numbers, lists and dicts: {error}."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if hasattr(value, "getexif"):  # a Pillow image
        stream = io.BytesIO()
        (value.convert("RGB") if value.mode == "CMYK" else value).save(stream, "PNG", exif=value.getexif())
        value = stream.getvalue()
    if isinstance(value, bytes):
        return {"bytes": f"data:;base64,{base64.b64encode(value).decode()}"}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # Anything else matters only in a column that is read, where this is refused with the row's number.
    return value.tolist() if hasattr(value, "tolist") else {"python": type(value).__name__}
