"""Which tokens an image becomes in each family, and its pixels as the tower takes them.

The pixels come from transformers' own image processors, on Pillow. Its whole processors are not used, since most
cannot be built without torchvision, and none gives an image's tokens from its size alone.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.data.cache import digest_of
from trimtab.data.images.loading import pillow
from trimtab.data.problems import BadRow
from trimtab.errors import InputError

_TOWER_INPUTS = ("pixel_values", "image_grid_thw", "image_position_ids", "image_sizes")


@dataclass(frozen=True)
class Shape:
    """What an image of some size becomes."""

    ids: list[int]  # the image token once for each feature, and any tokens that frame those
    options: dict[str, Any] = field(default_factory=dict)  # for the image processor
    grid: tuple[int, int] | None = None  # rows and columns of tokens, where positions have three axes


def is_bidirectional(config: Any) -> bool:
    """Whether an image's tokens see the later ones of that image, as in Gemma 3 and the larger Gemma 4."""
    asked = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    return config.model_type == "gemma3" or asked == "vision"


class Processor:
    """For towers that give every image the same number of tokens.

    `most` is data.max_image_tokens, and `area` is data.max_image_pixels.
    """

    leads = False  # whether images come before all text, wherever their markers are
    margin = ""  # text on both sides of an image, which is tokenised together with the text around it

    def __init__(self, config: Any, folder: Path, tokenizer: Any, most: int | None, area: int | None) -> None:
        self._config, self._folder, self._tokenizer = config, folder, tokenizer
        self._most, self._area = most, area
        self.token_id: int = config.image_token_id
        self.bidirectional = is_bidirectional(config)
        if most is not None and most < self.fewest:
            raise InputError(
                f"data.max_image_tokens={most}: {config.model_type} cannot make an image fewer than "
                f"{self.fewest} tokens. Set it to {self.fewest} or more."
            )

    @property
    def fewest(self) -> int:
        raise NotImplementedError

    @property
    def marker_id(self) -> int:
        """What the chat template writes for an image."""
        return self.token_id

    @property
    def embedded_id(self) -> int:
        """What the language model's embeddings look up at an image's rows."""
        return self.token_id

    @cached_property
    def marker(self) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(self.marker_id)) is None:
            raise InputError(
                f"The tokenizer lacks the model's image token, {self.marker_id}. Use the model's own tokenizer."
            )
        return str(token)

    def with_margins(self, text: str) -> str:
        return text.replace(self.marker, self.margin + self.marker + self.margin)

    @cached_property
    def identity(self) -> str:
        """Of all that decides an image's tokens and pixels."""
        files = [file.read_text("utf-8") for file in sorted(self._folder.glob("*processor_config.json"))]
        area = [self._area] if self._area else []
        return digest_of(self._config.model_type, self.token_id, self.fewest, self._most, files, *area)

    def is_like(self, other: "Processor") -> bool:
        """Whether both make the same tokens and pixels of an image, however their settings are written."""
        probe = pillow().radial_gradient("L").convert("RGB").resize((90, 60))

        def made(each: Processor) -> tuple[Any, ...]:
            shapes = [each.shape(*size) for size in ((9, 9), (300, 800), (6000, 4000))]
            pixels = {name: (x.shape, x.tobytes()) for name, x in each.inputs(probe).items()}
            return each.embedded_id, each.bidirectional, shapes, pixels

        return type(self) is type(other) and made(self) == made(other)

    def shape(self, height: int, width: int) -> Shape:
        return self._shape(*self._scaled(height, width))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        factor = min(1, math.sqrt(self._area / (height * width))) if self._area else 1
        return max(1, int(height * factor)), max(1, int(width * factor))

    def _shape(self, height: int, width: int) -> Shape:
        return Shape([self.token_id] * self.fewest)

    def inputs(self, image: Any) -> dict[str, np.ndarray]:
        """The model's arguments for this one image."""
        options = self.shape(image.height, image.width).options
        image = image.resize(self._scaled(image.height, image.width)[::-1])
        made = self._pixels([image], return_tensors="np", **options)
        return {name: np.asarray(made[name]) for name in _TOWER_INPUTS if name in made}

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _too_narrow(self, height: int, width: int) -> BadRow:
        return BadRow(
            f"an image of {width} by {height} pixels is too narrow for this model"
            f"{' within data.max_image_tokens' * (self._most is not None)}. Pad or crop it."
        )

    @cached_property
    def _pixels(self) -> Any:
        pillow()
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(self._folder, backend="pil", trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"model.path: the image processor in {self._folder} does not load "
                f"({' '.join(str(error).split())[:200]}). Copy the model's preprocessor_config.json there."
            ) from None


class Llava(Processor):
    @property
    def fewest(self) -> int:
        tower = self._config.vision_config
        class_token = tower.model_type == "clip_vision_model"
        dropped = self._config.vision_feature_select_strategy == "default"
        return (tower.image_size // tower.patch_size) ** 2 + class_token - dropped


class Blip2(Processor):
    leads = True

    @property
    def fewest(self) -> int:
        return self._config.num_query_tokens


class Idefics3(Processor):
    """An image is a grid of tiles and then one tile of the whole, or that last one alone."""

    @property
    def fewest(self) -> int:
        tower = self._config.vision_config
        return (tower.image_size // tower.patch_size) ** 2 // self._config.scale_factor**2

    def _shape(self, height: int, width: int) -> Shape:
        pixels, frame, tile = self._pixels, "<fake_token_around_image>", self.marker * self.fewest
        whole, side = f"{frame}<global-img>{tile}{frame}", pixels.max_image_size["longest_edge"]
        for edge in range(pixels.size["longest_edge"], side, -side) if pixels.do_image_splitting else ():
            options = {"size": {"longest_edge": edge}}
            tiles, rows, columns = pixels.get_number_of_image_patches(height, width, dict(options))
            if rows and (self._most is None or tiles * self.fewest <= self._most):
                lines = (
                    "".join(f"{frame}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
                    for row in range(rows)
                )
                return Shape(self._ids("\n".join(lines) + "\n\n" + whole), options)
        return Shape(self._ids(whole), {"do_image_splitting": False})


class QwenVl(Processor):
    """An image keeps its proportions, and has a token for each square of patches."""

    @property
    def fewest(self) -> int:
        return 1

    def _shape(self, height: int, width: int) -> Shape:
        pixels = self._pixels
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = pixels.patch_size * pixels.merge_size
        least, most = pixels.size["shortest_edge"], pixels.size["longest_edge"]
        most = most if self._most is None else min(most, self._most * side**2)
        # Sides are rounded, at times upwards, so the first limit may not be low enough.
        for area in range(most, 0, -(side**2)):
            size = {"shortest_edge": min(least, area), "longest_edge": area}
            try:
                rows, columns = (edge // side for edge in smart_resize(height, width, side, *size.values()))
            except ValueError:
                break
            if self._most is None or rows * columns <= self._most:
                return Shape([self.token_id] * (rows * columns), {"size": size}, (rows, columns))
        raise self._too_narrow(height, width)


class Mistral3(Processor):
    """An image keeps its proportions, and each row of its tokens ends with a token of text."""

    @property
    def fewest(self) -> int:
        return 1

    def _shape(self, height: int, width: int) -> Shape:
        longest = self._pixels.size["longest_edge"]
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        side = self._config.vision_config.patch_size * self._config.spatial_merge_size
        blank = np.broadcast_to(0, (3, height, width))
        for edge in (*range(longest, side, -side), side):
            size = get_resize_output_image_size(blank, edge, side, "channels_first")
            rows, columns = size[0] // side, size[1] // side
            if 0 < rows * columns <= (self._most or rows * columns):
                row_end, image_end = self._ends
                ids = ([self.token_id] * columns + [row_end]) * rows
                return Shape([*ids[:-1], image_end], {"size": {"longest_edge": edge}, "patch_size": side})
        raise self._too_narrow(height, width)

    @cached_property
    def _ends(self) -> list[int]:
        if len(ids := self._ids("[IMG_BREAK][IMG_END]")) != 2:
            raise InputError("The tokenizer lacks [IMG_BREAK] or [IMG_END]. Use the model's own tokenizer.")
        return ids


class Gemma3(Processor):
    margin = "\n\n"

    @property
    def marker_id(self) -> int:
        return self._config.boi_token_id

    @property
    def fewest(self) -> int:
        return self._config.mm_tokens_per_image

    def _shape(self, height: int, width: int) -> Shape:
        ids = [self._config.boi_token_id, *[self.token_id] * self.fewest, self._config.eoi_token_id]
        return Shape(ids, {"do_pan_and_scan": False})


class Gemma4(Processor):
    """An image keeps its proportions, and is scaled to fill one of a few budgets of tokens."""

    BUDGETS = (70, 140, 280, 560, 1120)

    @property
    def embedded_id(self) -> int:
        return self._config.text_config.pad_token_id

    @property
    def fewest(self) -> int:
        return self.BUDGETS[0]

    def _shape(self, height: int, width: int) -> Shape:
        pixels = self._pixels
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        most = min(pixels.max_soft_tokens, self._most or pixels.max_soft_tokens)
        budget = max(each for each in self.BUDGETS if each <= most)
        patch, pooled = pixels.patch_size, pixels.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(height, width, patch, budget * pooled**2, pooled)
        ids = [self.token_id] * (height * width // (patch * pooled) ** 2)
        return Shape(
            [self._config.boi_token_id, *ids, self._config.eoi_token_id], {"max_soft_tokens": budget}
        )


PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenVl),
    "mistral3": Mistral3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "llava": Llava,
    "blip-2": Blip2,
}


def processor_for(
    config: Any, folder: Path, tokenizer: Any, most: int | None, area: int | None = None
) -> Processor:
    return PROCESSORS[config.model_type](config, folder, tokenizer, most, area)
