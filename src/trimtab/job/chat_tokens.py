"""Finding special tokens that the data uses and the base model never saw.

Such a token's embedding is still zero, or has moved in step with every other unseen token's. A frozen head cannot
tell those apart, so the model may never learn to end its turn.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from trimtab.checkpoint.reader import WeightFiles
from trimtab.data import Examples
from trimtab.models.blueprint import Blueprint

# SmolLM2-135M's end-of-turn token has a cosine of 0.9999 with its unused ones, and 0.991 after chat training.
ALIKE = 0.999
FAINT = 0.01  # of an ordinary token's norm
EXAMPLES_READ, ROWS_READ = 256, 64


def untrained_chat_tokens(blueprint: Blueprint, examples: Examples) -> list[str]:
    tokenizer, model = blueprint.tokenizer(), blueprint.skeleton
    if tokenizer is None or blueprint.selection is None:
        return []
    added = sorted(index for index in tokenizer.added_tokens_decoder if index < blueprint.vocabulary)
    read = [examples[index] for index in range(min(len(examples), EXAMPLES_READ))]
    sample, targets = (
        np.concatenate([getattr(each, field) for each in read]) for field in ("input_ids", "labels")
    )
    if examples.gallery:  # an image's token is never looked up, nor predicted
        sample = sample[sample != examples.gallery.processor.token_id]
    used = np.intersect1d(added, sample).tolist()[:ROWS_READ]
    if not used:
        return []

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is end for end in ends)]
    head = next((name for name in names if model.get_submodule(name) is ends[1]), None)
    stored = blueprint.stored
    # Rows past the tokenizer's last token were never seen either.
    unseen = sorted({*used, *added[-ROWS_READ:], *range(blueprint.vocabulary)[-4:]})
    found: set[int] = set()
    for name in (f"{name}.weight" for name in names):
        key = stored.key(name)
        if key and not blueprint.trains_whole(name) and stored.files.shape(key)[0] == blueprint.vocabulary:
            ordinary = _rows(
                stored.files, key, np.linspace(0, blueprint.vocabulary - 1, ROWS_READ, dtype=int)
            )
            rows = _rows(stored.files, key, unseen)
            faint = rows.norm(dim=1) < FAINT * ordinary.norm(dim=1).median()
            alike = (normalize(rows) @ normalize(rows).T).fill_diagonal_(0).amax(1) > ALIKE
            # Likeness harms only in the head, and only for a token that is to be predicted.
            alike &= torch.from_numpy(np.isin(unseen, targets)) & (name == f"{head}.weight")
            found |= {token for token, flagged in zip(unseen, faint | alike, strict=True) if flagged}
    if not (tokens := sorted(found.intersection(used))):
        return []
    return [
        f"The base model looks untrained on {', '.join(tokenizer.convert_ids_to_tokens(tokens))}, which the data "
        "uses, and LoRA leaves embeddings as they are: the model may not learn to end its replies. Start from the "
        f"model's chat version, or set 'lora.also_train=[{','.join(name.rpartition('.')[2] for name in names)}]'."
    ]


def _rows(files: WeightFiles, key: str, tokens: Iterable[int]) -> Tensor:
    reader = files.reader(key)
    return torch.cat(
        [chunk for token in tokens for _, chunk in reader.chunks(range(token, token + 1))]
    ).float()
