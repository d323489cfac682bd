"""TensorBoard's event files, through torch's writer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab.extras import optional

_TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "lr": "train/learning_rate",
    "loss_scale": "train/loss_scale",
    "peak_bytes": "train/peak_bytes",
}


def check_installed() -> None:
    optional("tensorboard", "output.tensorboard")


class Board:
    """Whatever an earlier attempt wrote from step `first` on is hidden, since those steps are taken again."""

    def __init__(self, folder: Path, first: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """Flushed, so that a run which is killed leaves no gap before its checkpoint."""
        for tag, figure in figures.items():
            self._writer.add_scalar(tag.encode(errors="replace").decode(), figure, step)
        self._writer.flush()

    def add_record(self, record: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl."""
        if "eval_loss" in record:
            figures = {f"eval/{record['eval_set']}": record["eval_loss"]}
        else:
            figures = {tag: record[key] for key, tag in _TAGS.items() if key in record}
            figures["train/tokens_per_second"] = record["tokens"] / record["seconds"]
        self.add(
            record["step"], {tag: float("nan") if each is None else each for tag, each in figures.items()}
        )

    def close(self) -> None:
        self._writer.close()
