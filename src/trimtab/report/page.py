"""report.html: one file with no script, whose policy lets it load nothing."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from trimtab.config import format_size
from trimtab.config.validation import fields
from trimtab.report.charts import Chart, Series, chart, figure, stacked
from trimtab.report.run import Points, Run
from trimtab.terminal import printable

_ABSENT = "\N{EM DASH}"


@dataclass(frozen=True)
class _Setting:
    key: str
    values: list[str]  # one for each run
    chosen: bool  # other than the default

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


def page(runs: Sequence[Run]) -> str:
    names, style = _names(runs), _source("page.css")
    text = _template().render(
        runs=runs,
        names=names,
        charts=_charts(runs, names),
        sets=list(dict.fromkeys(name for run in runs for name in run.evaluations)),
        settings=_settings(runs),
        stacked=stacked,
        why_no_samples=_why_no_samples,
        absent=_ABSENT,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        style=Markup(style),
        style_digest=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
    )
    return printable(text.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": format_size,
        "figure": figure,
        "commas": "{:,}".format,
        "duration": _duration,
    }
    return environment.from_string(_source("page.html"))


def _source(name: str) -> str:
    return (files("trimtab.report") / name).read_text("utf-8")


def _names(runs: Sequence[Run]) -> list[str]:
    """As little of each path as tells the runs apart."""
    names = [run.path.name for run in runs]
    if len(set(names)) == len(names):
        return names
    shared = os.path.commonpath([run.path.parent for run in runs])
    return [str(run.path.relative_to(shared)) for run in runs]


def _charts(runs: Sequence[Run], names: Sequence[str]) -> list[Chart]:
    steps = max(run.steps for run in runs)

    def of(title: str, points: Callable[[Run], Points], **options: bool) -> Chart:
        series = [Series(names[number], number, points(run)) for number, run in enumerate(runs)]
        return chart(title, series, steps, **options)

    def evaluation(name: str) -> Chart:
        return of(f"Evaluation loss: {name}", lambda run: run.evaluations.get(name, []))

    if not any(run.records for run in runs):
        return []
    return [
        of("Training loss", lambda run: run.losses, noisy=True),
        *map(evaluation, dict.fromkeys(name for run in runs for name in run.evaluations)),
        of("Learning rate", lambda run: run.series("lr"), from_zero=True),
        of("Gradient norm, before clipping", lambda run: run.series("grad_norm"), noisy=True),
        of("Tokens per second", lambda run: run.speeds, noisy=True, from_zero=True),
    ]


def _settings(runs: Sequence[Run]) -> list[_Setting]:
    defaults = {key: _spelled(field.default) for key, field in fields().items() if not field.is_required()}
    found = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        default = defaults.get(key, _ABSENT)  # a run from before a key has its default
        values = [_spelled(run.settings[key]) if key in run.settings else default for run in runs]
        if not key.startswith("lora.") or any(run.settings.get("train.method") != "full" for run in runs):
            found.append(_Setting(key, values, values[0] != default))
    return found


def _spelled(value: Any) -> str:
    """As after `key=`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_spelled(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _why_no_samples(run: Run) -> str:
    if not run.notes:
        return "This run's folder has no report.json that can be read, and so no replies."
    if run.settings.get("output.samples") == 0:
        return "They are switched off, by output.samples=0."
    if run.state != "finished":
        return "They are written when a run finishes."
    return (
        run.notes.no_samples
        or "The weights are saved, and the replies had not been written when this page was."
    )


def _duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {whole} s" if minutes else f"{seconds:.1f} s"
