"""`trimtab eval`: the loss of a model or an adapter on data."""

import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.config import Config, LoraConfig, updated
from trimtab.errors import InputError, TrimtabError
from trimtab.export.saved import find_saved
from trimtab.job.agree import decided_once
from trimtab.job.launching import plan_launch, with_advice
from trimtab.job.prepare import read_corpus, saved_blueprint
from trimtab.job.quiet import quiet_libraries
from trimtab.job.run_folder import RunFolder
from trimtab.job.worker import Evaluation
from trimtab.launch.outside import outside_rank
from trimtab.planner.workload import Workload
from trimtab.terminal import note


@quiet_libraries()
def evaluate(config: Config, adapter: str | None) -> dict[str, Any] | None:
    """On `data.eval` if the job has it, else on `data.path`. None on all but the first of torchrun's ranks."""
    passed_over = _unmeasured_run(config) if adapter is None else []
    config = _with_adapter(config, adapter)
    blueprint = saved_blueprint(config)
    corpus = read_corpus(config, blueprint)
    sets = corpus.evals or {"data": corpus.train}
    workload = Workload.of(config, replace(corpus, train=next(iter(sets.values())), evals=sets), blueprint)
    with outside_rank(config.parallel.timeout) as outside:
        leads = outside is None or outside.number == 0
        note(corpus.findings + passed_over if leads else [])
        launch, plan = decided_once(
            outside, lambda: plan_launch(config, blueprint, workload, outside, training=False)
        )
        with with_advice(launch, plan):
            losses = launch.run(Evaluation(launch, blueprint, sets), outside)

    if not math.isfinite(sum(losses.values())):
        raise TrimtabError(
            "The loss is not finite. Check the weights; if model.dtype is fp16, try bf16 or fp32."
        )
    counts = {name: int(examples.supervised.sum()) for name, examples in sets.items()}
    total = sum(counts.values())
    answer = _figures(sum(losses[name] * counts[name] for name in sets) / total, total)
    return answer | {"sets": {name: _figures(losses[name], counts[name]) for name in sets}} if leads else None


def _unmeasured_run(config: Config) -> list[str]:
    run = config.output.dir
    if run is None or not RunFolder(Path(run).expanduser()).record_file.is_file():
        return []
    return [
        f"This measures the model before training. For the run's result, add --adapter {shlex.quote(str(run))}"
    ]


def _with_adapter(config: Config, adapter: str | None) -> Config:
    """The job's own `lora` keys describe training, and have no say in what a saved adapter is."""
    start = config.lora.init_from
    if adapter is not None:
        if not Path(adapter).expanduser().is_dir():
            raise InputError(f"--adapter: {adapter} is not a folder. Give a run's folder, or an adapter's.")
        saved = find_saved(adapter)
        start = str(saved.adapter.folder) if saved.adapter else None
        # What the adapter was trained against goes with it, unless the job says otherwise.
        inherited = {"quantize", "double_quant", "overrides"} - config.model.model_fields_set
        changes = {f"model.{key}": getattr(saved.model, key) for key in inherited}
        if saved.max_image_tokens and not config.data.max_image_tokens:
            changes["data.max_image_tokens"] = saved.max_image_tokens
        config = updated(config, changes | ({} if saved.adapter else {"model.path": saved.model.path}))
    lora = LoraConfig.model_validate({"init_from": start})
    return updated(
        config.model_copy(update={"lora": lora}), {"train.method": "lora", "train.recompute": "none"}
    )


def _figures(loss: float, tokens: int) -> dict[str, Any]:
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "supervised_tokens": tokens}
