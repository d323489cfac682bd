"""TRL's SFTTrainer in shape, and `trimtab.train` in substance."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.compat import sft_arguments as given
from trimtab.config import Config, load_config, updated
from trimtab.config.importers.trl import import_trl
from trimtab.errors import InputError, TrimtabError
from trimtab.results import TrainResult
from trimtab.terminal import note


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float  # the mean over the steps
    metrics: dict[str, float]


@dataclass
class State:
    global_step: int = 0
    log_history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl


class SFTTrainer:
    """`args` is an SFTConfig, TrainingArguments or a mapping; any of their fields may be a keyword too.

    `settings` are trimtab's own dotted keys, which win over all of those.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        tokenizer: Any = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Callable[[Any], Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        self.args, self.train_dataset, self.eval_dataset = args, train_dataset, eval_dataset
        self.processing_class = self.tokenizer = tokenizer if processing_class is None else processing_class
        self.state = State()
        self.result: TrainResult | None = None
        self._model = None if isinstance(model, str | os.PathLike) else model
        self._trained_job: Config | None = None

        findings = given.check_code(data_collator, self.tokenizer, keywords)
        arguments = given.merged(model, args, peft_config, quantization_config, keywords)
        self._rows = given.Rows(formatting_func, arguments.get("dataset_text_field") or "text")
        own = {"parallel.devices": given.device_count(arguments, settings or {}), **(settings or {})}
        if train_dataset is None and eval_dataset is None and "data.path" not in own:
            raise InputError("SFTTrainer needs train_dataset, or eval_dataset if it only evaluates.")
        held_out = list(_named(eval_dataset).values())
        data = held_out[0] if train_dataset is None and held_out else train_dataset
        imported = import_trl(arguments, own, columns=self._rows.columns(data))
        imported.no_effect = given.chosen(imported.no_effect, arguments, args, peft_config)
        made = {"output.dir": "trainer_output"} | imported.settings | self._rows.settings(data)
        if held_out:
            made["data.eval"] = [self._rows.of(each) for each in held_out]
        self.config = load_config(made, own)
        if self._model is not None:
            from trimtab.compat.held_model import check_held

            findings += check_held(self._model, self.config)
        note(findings + imported.findings if _leads() else [])

    @property
    def model(self) -> Any:
        """The object that was given. For a name, the model is loaded on the host when it is first asked for."""
        if self._model is None:
            from trimtab.compat.held_model import loaded

            self._model = loaded(self.config, self.result.weights if self.result else None)
        return self._model

    def train(self, resume_from_checkpoint: bool | None = None) -> TrainOutput:
        """A run always resumes from the newest checkpoint in `output_dir`."""
        if resume_from_checkpoint not in (None, True, False):
            raise InputError(
                "resume_from_checkpoint: a run resumes from the newest checkpoint in output_dir. Give True."
            )
        if self.train_dataset is None and self.eval_dataset is not None:
            raise InputError("train() needs train_dataset. Give it to SFTTrainer.")
        if self.result is None:
            from trimtab.compat.held_model import with_result
            from trimtab.job.train import run_training

            job = self._job()
            self.result, self._trained_job = run_training(job), job
            self.state = State(self.result.steps, self.result.metrics)
            if self._model is not None:
                self._model = with_result(self._model, self.result.weights)
        steps = [line for line in self.result.metrics if "loss" in line]
        losses = [step["loss"] for step in steps if step["supervised_tokens"] and not step.get("skipped")]
        loss, seconds = sum(losses) / len(losses), sum(step["seconds"] for step in steps)
        return TrainOutput(self.result.steps, loss, {"train_loss": loss, "train_runtime": seconds})

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """`eval_loss`, or `eval_NAME_loss` for each set in a mapping."""
        from trimtab.job.evaluate import evaluate

        if not (sets := _named(self.eval_dataset if eval_dataset is None else eval_dataset)):
            raise InputError("evaluate() needs eval_dataset. Give it here, or to SFTTrainer.")
        job, figures = self._job(), {}
        for name, data in sets.items():
            on_data = updated(job, {"data.eval": None} | self._rows.settings(data))
            answer = evaluate(on_data, str(self.result.dir) if self.result else None)
            key = "_".join(filter(None, (metric_key_prefix, name, "loss")))
            figures[key] = _from_leader(job, answer.copy if answer else dict)["loss"]
        return figures

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Copy the adapter, or the whole model, with its tokenizer. The run's folder has them already."""
        if self.result is None:
            raise InputError("There is nothing to save before train().")
        target = Path(self.result.dir if output_dir is None else output_dir).expanduser()
        try:
            if _leads() and target.resolve() != self.result.weights.resolve():
                shutil.copytree(self.result.weights, target, dirs_exist_ok=True)
        except OSError as error:
            raise TrimtabError(
                f"Cannot write {target}: {error}. Free some space, or write elsewhere."
            ) from error

    def _job(self) -> Config:
        """With the model and the tokenizer as they are now."""
        from trimtab.compat.distributed import leave_process_group
        from trimtab.compat.held_model import on_disk

        findings = leave_process_group()
        note(findings if _leads() else [])
        return self._trained_job or updated(
            self.config, _from_leader(self.config, lambda: on_disk(self._model, self.tokenizer, self.config))
        )


def _named(data: Any) -> dict[str, Any]:
    return {} if data is None else dict(data) if isinstance(data, Mapping) else {"": data}


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _from_leader(config: Config, make: Callable[[], Any]) -> Any:
    from trimtab.job.agree import decided_once
    from trimtab.launch.outside import outside_rank

    with outside_rank(config.parallel.timeout) as outside:
        if outside:
            outside.pulse.doing("preparing the model", "slow")
        return decided_once(outside, make)
