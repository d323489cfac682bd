"""From a command's words to flags, and the flags that lead to no setting."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from trimtab.errors import InputError
from trimtab.importers.unknowns import is_unknown, question, spelled, unknowns_in

MOST_WORDS = 5000
# Kernels, overlap, logging, padding and checkpoint housekeeping, and what trimtab always or never does.
IDLE_SWITCHES = """
    use-mcore-models use-legacy-models use-flash-attn use-fused-* use-mc2 use-ascend-* use-cp-* use-cpu-initialization
    use-dist-ckpt use-nanopipe* no-*-fusion no-async-* no-persist-layer-norm skip-bias-add no-load-* no-save-*
    no-overlap-* no-check-for-nan-* no-scatter-gather-* no-create-attention-mask-* no-mmap-bin-files no-shared-storage
    no-pad-to-seq-lengths no-initialization no-one-logger no-barrier-* overlap-* tp-comm-overlap sequence-parallel
    reuse-fp32-param cross-entropy-loss-fusion distribute-saved-activations recompute-norm
    recompute-activation-function recompute-in-* swap-attention swap-optimizer optimizer-cpu-offload manual-gc
    jit-compile variable-seq-lengths trust-remote-code exit-on-missing-checkpoint exit-signal-handler
    auto-detect-ckpt-format async-save enable-hf2mg-convert enable-mg2hf-convert override-opt*-scheduler lora-fusion
    lora-ckpt-filter qlora-save-dequantize log-throughput log-progress log-params-norm log-num-zeros-in-grad
    log-*-to-tensorboard profile profile-with-* profile-record-shapes moe-grouped-gemm moe-permutation-async-comm
    moe-permute-fusion moe-*-overlap* moe-tp-extend-ep moe-layer-recompute gemm-gradient-accumulation-fusion
    mla-fa-without-pad mla-mm-split mla-zero-memory mla-swap-* mla-fa-divide-qk mla-up-proj-tp-overlap
    recompute-mla-up-proj enable-mla-absorb coc-fused-kernel use-triton-* use-sparse-flash-attn use-torch-fsdp2
    mtp-mem-efficient-logits megatron-cp-in-bnsd kv-head-repeat-* enable-share-memory swap-layer-input
    save-layer-by-layer save-lora-to-hf only-convert-last-checkpoint enable-high-availability enable-hbmfault-repair
    enable-worker-reboot account-for-*-in-pipeline-split use-wandb
"""
IDLE_OPTIONS = """
    distributed-backend transformer-impl attention-backend ckpt-format dist-ckpt-* model-type-hf mg-save-dir
    ai-framework init-method-std make-vocab-size-divisible-by max-position-embeddings pad-to-multiple-of
    micro-batch-size tokenizer-type tokenizer-padding-side data-impl data-cache-path num-workers workers
    num-dataset-builder-threads log-interval logging-level timing-log-* tensorboard-* wandb-* profile-*
    manual-gc-interval empty-unused-memory-level num-layers-per-virtual-pipeline-stage
    num-virtual-stages-per-pipeline-rank context-parallel-algo cp-* ulysses-degree-in-cp attention-mask-type
    shape-order swap-modules swap-optimizer-times ddp-bucket-size DDP-impl recompute-norm-num-layers
    recompute-activation-function-num-layers recompute-modules local-rank lora-register-forward-hook
    moe-token-dispatcher-type moe-zero-memory* expert-tensor-parallel-size initial-loss-scale min-loss-scale
    loss-scale loss-scale-window hysteresis eval-interval eval-iters coc-mode coc-parallel-num schedules-method
    loss-compute-mode loss-chunk-size mamba-chunk-size output-layer-slice-num padded-base-length hf-save-dir
    hf-cfg-dir mtp-spec mtp-loss-scaling-factor indexer-loss-coeff max-batch-size
"""
# They describe the model, and matter only if no config.json is at hand.
MODEL_SWITCHES = """
    group-query-attention swiglu geglu squared-relu qk-layernorm disable-bias-linear add-qkv-bias add-dense-bias
    untie-embeddings-and-output-weights use-rotary-position-embeddings use-glm-rope rotary-interleaved
    no-position-embedding norm-topk-prob multi-latent-attention multi-head-latent-attention shared-expert-gate
    moe-router-enable-expert-bias moe-router-pre-softmax add-rmsnorm-offset post-norm input-embeds-norm gelu-tanh
    no-enable-linear-qkv add-output-layer-bias no-post-layer-norm enable-mhc kv-compress enable-mla-scale-*
"""
MODEL_OPTIONS = """
    position-embedding-type normalization rotary-percent sliding-window n-shared-experts moe-shared-expert-*
    shared-expert-* moe-layer-freq first-k-dense-replace moe-router-*-topk moe-router-num-groups topk-group n-group
    moe-router-topk-scaling-factor routed-scaling-factor moe-router-score-function q-lora-rank kv-lora-rank qk-*-dim
    v-head-dim rope-scaling-* *-freq-factor original-max-position-embeddings beta-fast beta-slow query-pre-attn-scalar
    *-logit-softcapping embedding-multiplier-scale interleave-sliding-window full-attention-interval
    partial-rotary-factor linear-*-head-dim linear-num-*-heads mamba-d-* mamba-expand fc-type scale-emb scale-depth
    dim-model-base output-multiplier-scale swiglu-limit long-factor short-factor long-mscale short-mscale
    longrope-freqs-type index-* hc-* o-groups o-lora-rank compress-* n-hash-layers sliding-window-size
    original-seq-len rope-factor
"""
_OTHER_SWITCHES = """
    bf16 fp16 qlora use-distributed-optimizer recompute-activations no-shuffle eod-mask-loss pack neat-pack
    is-pairwise-dataset padded-samples full-shuffle-instruction-dataset reset-position-ids reset-attention-mask
    calculate-per-token-loss seq-aux use-global-aux-loss enable-dsa-indexer fix-router input-jitter finetune
    use-checkpoint-args is-instruction-dataset tokenizer-not-use-fast
"""
ROUNDING = "no-bf16-grads grad-reduce-in-bf16 *-in-fp32 moe-revert-type-after-topk"
DETERMINISTIC = "deterministic-mode npu-deterministic use-deter-comp"
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL | re.ASCII)


def dashed(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def mentions_in(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name with its values, in order. The first has no name, and holds the words before any flag."""
    mentions: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if flag := _FLAG.fullmatch(word):
            mentions.append((flag[1], [] if flag[2] is None else [flag[2]]))
        else:
            mentions[-1][1].append(word)
    return mentions


def parse_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Each flag's value, list of values, or True; and notes. As in argparse, a flag's last mention wins."""
    if len(words) > MOST_WORDS:
        raise InputError(f"The command has over {MOST_WORDS:,} words. Check its variables.")
    mentions = [(name and "--" + name.replace("_", "-"), values) for name, values in mentions_in(words)]
    switches = dashed(f"{IDLE_SWITCHES} {MODEL_SWITCHES} {_OTHER_SWITCHES} {ROUNDING} {DETERMINISTIC}")
    takes_none = {name: not name or any(fnmatchcase(name, each) for each in switches) for name, _ in mentions}
    flags: dict[str, Any] = {}
    notes, strays = [], []
    for name, values in mentions:
        # An unknown word that no flag needs as its value may be a whole group of flags.
        extra = (
            values if takes_none[name] else [v for v in values[1:] if is_unknown(v) and v == unknowns_in(v)]
        )
        strays += [(name, word) for word in extra]
        value = True if takes_none[name] or not values else values[0] if len(values) == 1 else values
        if flags.get(name, value) != value:
            notes.append(spelled(f"{name} is given as {flags[name]} and then as {value}. The last counts."))
        flags[name] = value
    if asked := question([word for _, word in strays]):
        raise InputError(f"The command may have more flags: {asked}")
    if strays:
        name, word = strays[0]
        place = f"follows {name}, which takes no value" if name else "belongs to no flag"
        raise InputError(f"{word!r:.80} {place}. Remove it, or give it the two dashes of a flag.")
    del flags[""]
    return flags, notes
