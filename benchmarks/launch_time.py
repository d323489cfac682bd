"""From a process's start to the end of its first optimizer step, trimtab against TRL; and how long help takes.

Both get the same folder of weights, the same file of chats and the same first batch, in fp32. They take turns. Each
has a cache of tokenised data, which is empty for a cold launch and as that launch left it for a warm one.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import RESULT, answer
from contestants import ALPHA, RANK

DATA = Path(__file__).parents[1] / "examples/demo/train.jsonl"
TRIMTAB = [sys.executable, "-m", "trimtab"]
BATCH = 16
IMPORTS = "import gc, os, sys; gc.disable(); from transformers import AutoTokenizer, LlamaForCausalLM"
LOADS = "AutoTokenizer.from_pretrained(sys.argv[1]), LlamaForCausalLM.from_pretrained(sys.argv[1], dtype='float32')"
FLOORS = {  # what no trainer on transformers can go below
    "Importing torch and transformers' Llama, and nothing else": f"{IMPORTS}; os._exit(0)",
    "That, and loading the tokenizer and the weights": f"{IMPORTS}; kept = {LOADS}; os._exit(0)",
}


def trl_first_step(model: str, out: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            answer({"seconds": time.perf_counter() - self.start, "tokens": int(logs["num_tokens"])})

    arguments = SFTConfig(
        out,
        per_device_train_batch_size=BATCH,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,  # which TRL turns on, and which would slow its step
        use_cpu=True,
        train_sampling_strategy="sequential",
        logging_steps=1,
        report_to="none",
    )
    SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_json(str(DATA)),
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()


def until(sign: str, command: list[str], cache: str) -> tuple[float, str]:
    """The seconds until the command prints a line with `sign`, and that line. The command is then killed."""
    env = os.environ | {"TRIMTAB_CACHE": cache, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
    earlier, start = [], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as process:
        for line in process.stdout or ():
            if sign in line:
                seconds = time.perf_counter() - start
                process.kill()
                return seconds, line
            earlier.append(line)
    sys.exit(f"{command} ended before its first step:\n{''.join(earlier)}")


def launch(trainer: str, model: str, cache: str) -> tuple[float, dict[str, Any]]:
    """The seconds in all, and the first step's own `seconds` and `tokens`."""
    with tempfile.TemporaryDirectory() as out:
        if trainer == "TRL":
            seconds, line = until(RESULT, [sys.executable, __file__, "--model", model, "--trl", out], cache)
            return seconds, json.loads(line.partition(RESULT)[2])
        settings = f"model.dtype=fp32 data.shuffle=false train.batch_size={BATCH} parallel.device=cpu".split()
        settings += [f"lora.rank={RANK}", f"lora.alpha={ALPHA}", f"model.path={model}", f"data.path={DATA}"]
        seconds, _ = until("step 1/", [*TRIMTAB, "train", *settings, f"output.dir={out}"], cache)
        return seconds, json.loads(Path(out, "metrics.jsonl").read_text().partition("\n")[0])


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        return trl_first_step(options.model, options.trl)

    import trimtab
    from trimtab.models.location import Location

    compileall.compile_dir(Path(trimtab.__file__).parent, quiet=1)  # as pip has done for TRL
    model = str(Location("--model", options.model).folder(weights=True))
    runs = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as caches:
            for state in ("cold", "warm"):
                for trainer in ("trimtab", "TRL"):
                    runs[state, trainer].append(launch(trainer, model, f"{caches}/{trainer}"))

    print("| Data cache | Trainer | Seconds to the end of step 1 (range) | Before the step | Its tokens |")
    print("|---|---|--:|--:|--:|")
    for (state, trainer), results in runs.items():
        totals = [seconds for seconds, _ in results]
        before = statistics.median(seconds - step["seconds"] for seconds, step in results)
        total = f"{statistics.median(totals):.1f} ({min(totals):.1f} to {max(totals):.1f})"
        print(f"| {state} | {trainer} | {total} | {before:.1f} | {results[0][1]['tokens']} |")
    print()
    for words in ("--help", "train --help", "complete -- train lora."):
        print(
            f"trimtab {words}: {statistics.median(seconds_of(TRIMTAB + words.split()) for _ in range(5)):.2f} s"
        )
    for name, code in FLOORS.items():
        times = [seconds_of([sys.executable, "-c", code, model]) for _ in range(options.rounds)]
        print(f"{name}: {statistics.median(times):.1f} s")


if __name__ == "__main__":
    main()
