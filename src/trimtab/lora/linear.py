"""A linear layer that may be frozen, 4-bit, cut across ranks and adapted, under its usual weight name."""

from typing import Any

import torch
from torch import Tensor, nn

from trimtab.errors import InputError
from trimtab.lora.peft_format import lora_scale
from trimtab.lora.projection import Operands, project
from trimtab.ops.four_bit import FourBit
from trimtab.ops.kernels import Kernels
from trimtab.ops.region import Region


class _NoWeightError(InputError, AttributeError):
    pass


class Linear(nn.Module):
    """Takes over the parameters of a torch or transformers linear layer that is on the meta device.

    Parameters keep their whole shapes until they are allocated; `regions` says which part this rank holds.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None

    def __init__(self, original: nn.Module, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        self.transposed = not isinstance(original, nn.Linear)  # GPT-2's Conv1D stores (in, out)
        self.weight = original.get_parameter("weight")
        self.register_parameter("bias", getattr(original, "bias", None))
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.out_features, self.in_features = self.weight.shape[:: -1 if self.transposed else 1]
        self.kernels, self.dtype = kernels, dtype
        self.scale, self.dropout = 1.0, 0.0
        self.regions: dict[str, Region] = {}
        self.four_bit: FourBit | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "codes" in self._parameters:
            raise _NoWeightError(
                "model.quantize: this model reads a layer's weight directly, which 4 bits rule out. Use none."
            )
        return super().__getattr__(name)

    def adapt(self, rank: int, alpha: float, dropout: float, rslora: bool = False) -> None:
        self.lora_A = nn.Parameter(torch.empty(rank, self.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(self.out_features, rank, device="meta"))
        self.scale, self.dropout = lora_scale(rank, alpha, rslora), dropout

    def keep_outputs(self, *runs: range) -> None:
        """Column parallel: A stays whole."""
        self.regions = dict.fromkeys(("weight", "bias", "lora_B"), Region(runs))

    def keep_inputs(self, columns: range) -> None:
        """Row parallel: B and the bias stay whole, and outputs are terms of a sum over ranks."""
        self.regions = {"weight": Region((range(self.out_features),), columns)}
        if self.lora_A is not None:
            self.regions["lora_A"] = Region((range(self.lora_A.shape[0]),), columns)

    def operands(self, with_bias: bool = True) -> Operands:
        """The parameters as they are now; under FSDP, that means gathered."""
        four_bit, kernels, dtype, transposed = self.four_bit, self.kernels, self.dtype, self.transposed
        if four_bit is None:
            weight = self.weight

            def matrix() -> Tensor:
                return (weight.T if transposed else weight).to(dtype)
        else:
            weight = None
            stored = {
                name: getattr(self, name) for name in four_bit.row_tensors() | four_bit.shared_tensors()
            }

            def matrix() -> Tensor:
                return four_bit.restore(stored, dtype, kernels.dequantize)

        return Operands(
            matrix=matrix,
            parameters=(weight, self.bias if with_bias else None, self.lora_A, self.lora_B),
            outputs=self.out_features,
            transposed=transposed,
            scale=self.scale,
            dropout=self.dropout if self.training else 0.0,
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype)
        with torch.autocast(x.device.type, enabled=False):
            (output,) = project(rows, [self.operands()], self.kernels)
        return output.view(*x.shape[:-1], -1)
