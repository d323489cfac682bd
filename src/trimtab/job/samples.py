"""Replies to a few of the data's prompts, from the trained weights and then from those that the run began with."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.config import Config
from trimtab.data import IGNORE, Corpus, Examples
from trimtab.data.chat import end_token_ids
from trimtab.errors import InputError
from trimtab.models.blueprint import Blueprint
from trimtab.models.families import rotates_by_length
from trimtab.models.weights import StartingWeights, load
from trimtab.report.notes import Reply, Sample
from trimtab.results import StageMemory
from trimtab.training.engine import Engine
from trimtab.training.generation import Prompt, Speaker
from trimtab.training.precision import DTYPES

CANDIDATES = 256
SHORT_TOKENS = 256  # longer prompts are taken only where there are too few of these
OPENING_TOKENS = 96  # the most that is taken as the prompt of a text that is learned throughout
# Each round of replies may take the greater of these.
LEAST_SECONDS = 5.0
MOST_SHARE = 0.01  # of the training's time
NO_TOKENIZER = "The model has no tokenizer, so its replies cannot be written as text."
NO_PROMPT = "No example that was looked at begins with a prompt that leaves room for a reply."
NO_TIME = "The time for replies ran out, or a signal came, before there was one."


@dataclass(frozen=True)
class Sampling:
    config: Config
    blueprint: Blueprint
    corpus: Corpus
    stages: Sequence[StageMemory]

    def take(self, engine: Engine, trained_seconds: float, stop: Callable[[], int]) -> list[Sample] | str:
        """Rank 0's answer counts: samples, or why there are none. This is the end of the engine's training."""
        tokenizer = self.blueprint.tokenizer() if engine.mesh.rank == 0 else None
        if (ends := engine.mesh.host.objects(None if tokenizer is None else _ends(tokenizer))[0]) is None:
            return NO_TOKENIZER
        engine.optimizer = None  # its memory is the cache's now
        examples = next(iter(self.corpus.evals.values()), self.corpus.train)
        prompts = self._prompts(examples, self.blueprint.source.context)
        if not (caches := self._cache_fits(prompts)):  # then no pass may be longer than a planned one
            longest = max(examples.lengths.max(), self.corpus.train.lengths.max())
            prompts = self._prompts(examples, int(longest))
        if not prompts:
            return NO_PROMPT
        speaker = Speaker(engine, examples, ends, caches)

        def replies() -> list[list[int]]:
            deadline = time.monotonic() + max(LEAST_SECONDS, MOST_SHARE * trained_seconds)
            return speaker.replies(prompts, lambda: bool(stop()) or time.monotonic() > deadline)

        if not any(after := replies()):
            return NO_TIME
        starting = StartingWeights(self.blueprint, self.config.train.seed)
        load([slot for slot in engine.slots if slot.trained], starting)
        answered = [each for each in zip(prompts, replies(), after, strict=True) if all(each)]
        if tokenizer is None or not answered:
            return NO_TIME
        return [_sample(tokenizer, ends, examples, *each) for each in answered]

    def _prompts(self, examples: Examples, longest: int | None) -> list[Prompt]:
        """Different ones from all over the set. With its reply, none has over `longest` tokens."""
        count, most = self.config.output.samples, self.config.output.sample_tokens
        spread = np.linspace(0, len(examples), min(len(examples), CANDIDATES), endpoint=False).astype(int)
        found: dict[bytes, Prompt] = {}
        for index in spread[examples.supervised[spread] > 0].tolist():
            example = examples[index]
            length = int(np.argmax(example.labels[1:] != IGNORE)) + 1
            if length == 1:
                length = min(OPENING_TOKENS, len(example.labels) // 2)
                length = max([length, *(picture.span.stop + 1 for picture in example.pictures)])
            room = min(most, longest - length) if longest and longest > 0 else most
            if room > 0 and length < len(example.labels):
                found.setdefault(example.content()[:length].tobytes(), Prompt(index, length, room))
        short = [prompt for prompt in found.values() if prompt.length <= SHORT_TOKENS]
        if len(short) < count:
            return sorted(found.values(), key=lambda each: each.length)[:count]
        return [short[number * len(short) // count] for number in range(count)]

    def _cache_fits(self, prompts: Sequence[Prompt]) -> bool:
        """In half of what training no longer needs, since a prompt's keys are held twice for a moment."""
        blueprint, config = self.blueprint, self.blueprint.config
        if not blueprint.family.packs or rotates_by_length(blueprint.skeleton):
            return False
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = 2 * getattr(config, "num_key_value_heads", heads) * size
        tokens = sum(prompt.length + prompt.most for prompt in prompts)
        layer_bytes = tokens * width * DTYPES[self.config.model.dtype].itemsize
        return all(
            2 * stage.layers * layer_bytes
            <= sum(stage.breakdown[kind] for kind in ("activations", "gradients", "optimizer"))
            for stage in self.stages
        )


def _ends(tokenizer: Any) -> list[int]:
    try:
        return end_token_ids(tokenizer)
    except InputError:  # a template that the data did not need
        return [tokenizer.eos_token_id]


def _sample(
    tokenizer: Any, ends: list[int], examples: Examples, prompt: Prompt, before: list[int], after: list[int]
) -> Sample:
    def text(ids: list[int]) -> str:
        known = [token for token in ids if token < len(tokenizer)]  # an embedding may have spare rows
        return tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def reply(ids: list[int], whole: bool) -> Reply:
        return Reply(text([token for token in ids if token not in ends]), whole)

    example = examples[prompt.example]
    labels = example.labels[prompt.length :].tolist()
    wanted = labels[: [*labels, IGNORE].index(IGNORE)]
    return Sample(
        origin=examples.origin(prompt.example),
        prompt=text(example.input_ids[: prompt.length].tolist()),
        images=sum(picture.span.start < prompt.length for picture in example.pictures),
        expected=reply(wanted[: prompt.most], len(wanted) <= prompt.most),
        before=reply(before, before[-1] in ends),
        after=reply(after, after[-1] in ends),
    )
