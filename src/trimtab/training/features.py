"""What a frozen tower made of each image, kept on disk for later epochs and later runs."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from trimtab.config.cache import cache_folder
from trimtab.data.cache import code_digest, digest_of, remove_unused
from trimtab.data.gallery import stamp
from trimtab.models import towers
from trimtab.models.blueprint import Blueprint
from trimtab.terminal import note

SPARED_BYTES = 2**31  # of the disk, which checkpoints need more


class FeatureCache:
    """A file is whole or absent. One that cannot be read or written only costs the tower's time."""

    def __init__(self, blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> None:
        self._blueprint, self._arithmetic = blueprint, (dtype, device.type, torch.__version__)
        self._writes = True

    def __call__(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        file = self._folder / f"{digest_of(key)}.safetensors"
        with suppress(OSError, SafetensorError):
            return load(file.read_bytes())["features"]
        features = compute().contiguous()
        if self._writes:
            try:
                self._write(file, save({"features": features.cpu()}))
            except OSError as error:
                self._writes = False
                note([f"No more image features are cached in {self._folder.parent}: {error.strerror}."])
        return features

    @cached_property
    def _folder(self) -> Path:
        """Named after all but the image that decides its features."""
        blueprint, start = self._blueprint, self._blueprint.start
        files = list(blueprint.source.weights().files)
        if start and blueprint.vision and any(map(blueprint.vision.part, start.modules + start.whole)):
            files += sorted(start.folder.glob("adapter_*"))
        weights = [(str(file.resolve()), stamp(str(file))) for file in files]
        model = blueprint.source.fields, blueprint.source.settings.overrides, weights
        code = code_digest(), Path(towers.__file__).read_text("utf-8")
        folder = cache_folder() / "features" / digest_of(model, code, self._arithmetic)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            remove_unused(folder.parent)
        return folder

    def _write(self, file: Path, data: bytes) -> None:
        if shutil.disk_usage(file.parent).free < SPARED_BYTES + len(data):
            raise OSError(0, "the disk is nearly full")
        with tempfile.TemporaryDirectory(prefix="draft-", dir=file.parent) as drafts:
            with Path(drafts, file.name).open("wb") as draft:
                draft.write(data)
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, file)
