"""Your own nn.Module in your own loop, written as for DeepSpeed. From the repository's root:

    trimtab launch --devices 2 examples/own-loop/train.py --steps 200 --warmup 20 --rate 3e-3

The model learns to clean a noisy tone, given the tone's number. Run it again with more steps, on any number of
devices, and it resumes.
"""

import argparse
import math
from pathlib import Path

import torch
import yaml
from torch import nn

import trimtab

TONES, SAMPLES = 8, 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        return hidden + self.mix(self.norm(hidden))


class Denoiser(nn.Module):
    """Takes a dict of tensors, and returns the loss."""

    def __init__(self, width=128):
        super().__init__()
        self.tone, self.read = nn.Embedding(TONES, width), nn.Linear(SAMPLES, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.write = nn.Linear(width, SAMPLES)

    def forward(self, batch):
        hidden = self.blocks(self.read(batch["noisy"]) + self.tone(batch["tone"]))
        return nn.functional.mse_loss(self.write(hidden).float(), batch["clean"].float())


def batch_of(size, seed):
    """In fp32 and on the host: the engine moves and casts it."""
    generator = torch.Generator().manual_seed(seed)
    tone = torch.randint(TONES, (size,), generator=generator)
    clean = torch.sin((tone[:, None] + 1) * torch.linspace(0, 2 * math.pi, SAMPLES))
    return {"tone": tone, "clean": clean, "noisy": clean + torch.randn(clean.shape, generator=generator)}


def main():
    settings = yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())
    rates = settings["experiment"]["training"]["deepspeed"]["scheduler"]["params"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=settings["experiment"]["steps"])
    parser.add_argument("--warmup", type=int, default=rates["warmup_num_steps"])
    parser.add_argument("--rate", type=float, default=rates["warmup_max_lr"])
    parser.add_argument("--log-every", type=int, default=settings["experiment"]["training"]["log_every"])
    parser.add_argument("--out", default="runs/own-loop")
    args = parser.parse_args()
    rates.update(warmup_num_steps=args.warmup, warmup_max_lr=args.rate)
    settings["experiment"]["training"]["deepspeed"]["tensorboard"].update(
        output_path=args.out, job_name="tensorboard"
    )

    engine, _, _, _ = trimtab.initialize(config=settings, model=Denoiser())
    engine.load_checkpoint(args.out)
    while engine.global_steps < args.steps:
        seed = engine.global_steps * engine.world_size + engine.global_rank
        loss = engine(batch_of(engine.train_micro_batch_size_per_gpu(), seed))
        engine.backward(loss)
        engine.step()
        if engine.global_rank == 0 and engine.global_steps % args.log_every == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.4f}")
    engine.save_checkpoint(args.out)
    engine.save_16bit_model(args.out, "model.safetensors")


if __name__ == "__main__":
    main()
