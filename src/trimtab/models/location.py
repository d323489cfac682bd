"""A folder or a Hub name, and the files there. Weights are fetched only when asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from trimtab.errors import InputError, nearest
from trimtab.models.download_bars import download_bars

_WEIGHT_FILES = (
    ["model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
)


class NotFound(InputError):
    """Neither the disk nor the Hub has it."""


class Location:
    """`key` is the setting that gave `path`. With `code`, Python files are fetched too.

    The Hub is asked once for each kind of file, and all come from the commit that the first came from.
    """

    def __init__(self, key: str, path: str, code: bool = False) -> None:
        self.key, self.path, self._code = key, path, code
        # os.path, unlike Path, takes another machine's path that is forbidden here as a missing one.
        self.local = Path(os.path.expanduser(path))
        if self.local.name == "config.json" and os.path.isfile(self.local):
            self.local = self.local.parent
        self._snapshot: Path | None = None  # in the Hub's cache, where it is named after its commit
        self._fetched: set[str] = set()  # patterns

    @property
    def name(self) -> str:
        """What finds it again from any working directory."""
        return str(self.local.resolve()) if os.path.isdir(self.local) else self.path

    def config_file(self) -> Path:
        if not self._is_on_hub():
            if not (self.local / "config.json").is_file():
                adapter = any(self.local.glob("adapter*"))
                fix = "An adapter goes in lora.init_from." if adapter else "Give the model's own folder."
                raise NotFound(f"{self.key}: {self.path} has no config.json. {fix}")
            return self.local / "config.json"
        if self._snapshot is None or not (self._snapshot / "config.json").is_file():
            with self._asking_the_hub(), download_bars() as bar:
                self._snapshot = Path(hf_hub_download(self.path, "config.json", tqdm_class=bar)).parent
        return self._snapshot / "config.json"

    def folder(self, weights: bool) -> Path:
        if not self._is_on_hub():
            return self.local
        small = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", *(["*.py"] if self._code else [])]
        for patterns in _WEIGHT_FILES if weights else ([],):
            folder = self._fetch(small + patterns)
            if any(any(folder.glob(pattern)) for pattern in patterns):
                break
        return folder

    def _fetch(self, patterns: list[str]) -> Path:
        if self._snapshot is None or not self._fetched.issuperset(patterns):
            commit = self._snapshot.name if self._snapshot else None
            with self._asking_the_hub(), download_bars() as bar:
                self._snapshot = Path(
                    snapshot_download(
                        self.path,
                        revision=commit,
                        allow_patterns=patterns,
                        ignore_patterns="*/*",
                        tqdm_class=bar,
                    )
                )
            self._fetched.update(patterns)
        return self._snapshot

    def _is_on_hub(self) -> bool:
        if os.path.isdir(self.local):
            return False
        if os.path.exists(self.local) or self.path.startswith((".", "/", "~")) or self.path.count("/") > 1:
            raise NotFound(f"{self.key}: {self.path} is not a folder. Give a model's folder or its Hub name.")
        return True

    @contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client's errors share no base class
            beside = [str(path) for path in self.local.parent.glob("*/")] if "/" in self.path else []
            hint = f" The nearest folder is {nearest(self.path, beside)}." if beside else ""
            raise NotFound(
                f"{self.key}: {self.path} is not a folder, and the Hub did not supply it "
                f"({brief(error)}). Check the spelling, your access to the model, and the network.{hint}"
            ) from None


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
