"""Greedy replies from the engine that trained, in whichever layout it has. No random number is drawn.

To the engine, each pass is an evaluation with no targets. A hook reads the likeliest tokens off the head while its
weight is gathered, and the keys and values of earlier tokens are a trunk, like any shared prefix.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trimtab.batch import Pack, Runs, Spans, Trunk
from trimtab.data import Examples
from trimtab.data.dealing import MicroBatch
from trimtab.data.outline import Entry, Outline
from trimtab.data.packing import packs, padded
from trimtab.models.vocabulary import Head
from trimtab.training.engine import Engine


@dataclass(frozen=True)
class Prompt:
    """The first `length` tokens of an example, with the images among them."""

    example: int
    length: int
    most: int  # tokens in the reply


class Speaker:
    """Every rank must make the same calls, and gets the same replies.

    Without `caches`, each token takes a pass over all that came before it, which any model can do.
    """

    def __init__(self, engine: Engine, examples: Examples, ends: Collection[int], caches: bool) -> None:
        self._engine, self._examples, self._ends, self._caches = engine, examples, ends, caches

    @torch.no_grad()
    def replies(self, prompts: Sequence[Prompt], stop: Callable[[], bool]) -> list[list[int]]:
        """With the token that ends each, if it came. Once any rank's `stop` is true, they are left as they are."""
        replies: list[list[int]] = [[] for _ in prompts]
        starts = [0, *accumulate(prompt.length + prompt.most for prompt in prompts)]
        cache, texts = Trunk(starts[-1]), [self._text(prompt) for prompt in prompts]

        def alone(index: int) -> list[int]:
            pack = _continued(texts[index], replies[index])
            trunk = Trunk(len(pack)) if self._caches else None
            tokens = self._next_tokens(pack, [len(pack) - 1], trunk)
            _keep(cache, trunk, range(starts[index], starts[index] + len(pack)))
            return tokens

        def together(group: list[int]) -> list[int]:
            latest = [_continued(texts[index], replies[index]) for index in group]
            held = [
                range(starts[i], starts[i] + len(each) - 1) for i, each in zip(group, latest, strict=True)
            ]
            trunk = Trunk(len(group))
            tokens = self._next_tokens(_last_tokens(latest, held, cache), range(len(group)), trunk)
            _keep(cache, trunk, [run.stop for run in held])
            return tokens

        while unfinished := [i for i, reply in enumerate(replies) if not self._ended(prompts[i], reply)]:
            cached = self._caches and all(replies)
            for group in [unfinished] if cached else [[index] for index in unfinished]:
                if self._engine.mesh.host.max_(torch.tensor([int(stop())])).item():
                    return replies
                for index, token in zip(group, together(group) if cached else alone(*group), strict=True):
                    replies[index].append(token)
        return replies

    def _ended(self, prompt: Prompt, reply: list[int]) -> bool:
        return len(reply) == prompt.most or (bool(reply) and reply[-1] in self._ends)

    def _text(self, prompt: Prompt) -> Pack:
        batch = MicroBatch(Outline((Entry(prompt.example, prompt.length, ()),)))
        pack = next(packs(self._examples, [batch], 0.0))
        return replace(
            pack, rows=pack.rows[:0], targets=pack.targets[:0], weights=pack.weights[:0], last_layer=None
        )

    def _next_tokens(self, pack: Pack, rows: Sequence[int], trunk: Trunk | None) -> list[int]:
        """What follows each of `rows`. The pack's keys and values are left in `trunk`."""
        engine, mesh = self._engine, self._engine.mesh
        found: list[tuple[Tensor, Tensor]] = []

        def read(module: Any, inputs: Any, output: Any) -> None:
            if isinstance(module, Head):  # whose scaling and cap keep the order of the logits
                hidden = module.spec.group.gather(inputs[0].squeeze(0))[list(rows)]
                with torch.autocast(hidden.device.type, enabled=False):
                    logits = module.spec.matmul(hidden, module.weight.to(hidden.dtype).T).float()
                best, ids = (logits if module.bias is None else logits + module.bias).max(1)
                found.append((best, ids + module.spec.first_id))
            else:
                found.append(output.logits[0, list(rows)].max(1))

        stage: Any = engine.model.body
        end = stage.model if hasattr(stage, "model") else getattr(stage.head, "body", stage.head)
        hook = end.register_forward_hook(read) if end is not None else None
        try:
            engine.evaluate([_Kept(**vars(_filled(pack, mesh.tensor.size, trunk)))])
        finally:
            if hook:
                hook.remove()
        # Each rank of a tensor group has a part of the vocabulary. Replicas have done the same work.
        own = [list(zip(best.tolist(), ids.tolist(), strict=True)) for best, ids in found]
        parts = [part for each in mesh.host.objects(own if mesh.data.rank == 0 else []) for part in each]
        return [max(choices, key=lambda choice: choice[0])[1] for choices in zip(*parts, strict=True)]


class _Kept(Pack):
    def release(self) -> None:
        """Its trunk is read after the pass."""


def _continued(text: Pack, reply: Sequence[int]) -> Pack:
    following = text.positions[..., -1:] + torch.arange(1, len(reply) + 1)
    return replace(
        text,
        tokens=torch.cat([text.tokens, text.tokens.new_tensor(reply)]),
        positions=torch.cat([text.positions, following], dim=-1),
        spans=Spans.of([len(text) + len(reply)]),
    )


def _last_tokens(texts: Sequence[Pack], held: Sequence[range], cache: Trunk) -> Pack:
    """One span for each text's last token, which finds the earlier ones at the cache's rows `held`."""
    keys = [(run, range(row, row + 1)) for row, run in enumerate(held, cache.tokens)]
    return replace(
        texts[0],
        tokens=torch.stack([text.tokens[-1] for text in texts]),
        positions=torch.stack([text.positions.flatten()[-1] for text in texts]),  # text is alike on all axes
        spans=replace(Spans.of([1] * len(texts), keys=keys), ancestors=(cache,)),
        images=(),
    )


def _filled(pack: Pack, multiple: int, trunk: Trunk | None) -> Pack:
    """With the filler that lets a tensor group share the tokens evenly."""
    spans, filler = pack.spans, padded(len(pack), multiple) - len(pack)
    if filler:
        end = sum(ancestor.tokens for ancestor in spans.ancestors) + len(pack)
        own: Runs = (range(end, end + filler),)
        spans = Spans.of([*spans.lengths, filler], keys=[*spans.keys, own])
    return replace(
        pack,
        tokens=torch.nn.functional.pad(pack.tokens, (0, filler)),
        positions=torch.nn.functional.pad(pack.positions, (0, filler)),
        spans=replace(spans, ancestors=pack.spans.ancestors, trunk=trunk),
    )


def _keep(cache: Trunk, new: Trunk | None, rows: Sequence[int]) -> None:
    """Each layer's entry is its keys, its values, and the two sums of their gradients, which stay empty."""
    places = None
    for layer, (keys, values, *sums) in new.layers.items() if new else ():
        if layer not in cache.layers:
            cache.layers[layer] = [x.new_zeros((cache.tokens, *x.shape[1:])) for x in (keys, values)] + sums
        places = torch.tensor(rows, device=keys.device) if places is None else places
        for held, added in zip(cache.layers[layer], (keys, values), strict=False):
            held.index_copy_(0, places, added)
