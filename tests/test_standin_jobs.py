"""Whole jobs on a second device, which refuses any tensor that is left on the CPU."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import assert_same, job, outcome, reference, run, write_adapter
from places import torchrun_places
from standin import run_on_standin
from tiny import token_rows, write_model, write_rows
from tiny_tokenizer import write_tokenizer

import trimtab
from trimtab.config import load_config
from trimtab.device import npu, open_device
from trimtab.export.chat import Chat
from trimtab.job.evaluate import evaluate
from trimtab.training import loop

ROWS = token_rows()
AUTO = {"parallel__device": "auto"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    model = write_model(folder / "model", hidden_size=64, intermediate_size=128)
    write_tokenizer(folder / "model")
    adapter = write_adapter(folder / "start", model, target_modules="all-linear")
    return model, write_rows(folder / "rows.jsonl", ROWS), adapter


def train(settings):
    result = trimtab.train(settings)
    assert load_config(result.dir / "config.yaml").parallel.device == "npu"
    return result


def train_as_rank(settings, place):
    os.environ.update(place)
    trimtab.train(settings)


def train_evaluate_and_chat(settings):
    result = train(settings)
    reply = Chat(str(result.dir), open_device("auto")).reply([{"role": "user", "content": "Hi"}], 6)
    return result, evaluate(load_config(settings), str(result.dir))["loss"], reply


def train_with_batches_left_behind(settings):
    npu.Npu.upload = lambda self, tensor: tensor
    train(settings)


def train_until_a_checkpoint(settings):
    save = loop.save_checkpoint

    def save_and_stop(*args):
        save(*args)
        raise trimtab.TrimtabError("stopped")

    loop.save_checkpoint = save_and_stop
    train(settings)


def train_beside_a_hog(settings):
    from trimtab.job import worker

    build = worker.build
    worker.build = lambda *args: (torch.empty(2**31, device="npu"), build(*args))[1]
    train(settings)


def test_train_evaluate_and_chat(files, tmp_path):
    model, data, adapter = files
    settings = job(model, data, tmp_path / "run", lora__init_from=adapter, data__eval=data, **AUTO)
    result, loss, reply = run_on_standin(train_evaluate_and_chat, settings)
    assert_same(outcome(result.dir), reference(model, ROWS, adapter))
    assert loss == pytest.approx(result.eval_losses["rows"], abs=1e-5)
    assert reply == Chat(str(result.dir), open_device("cpu")).reply([{"role": "user", "content": "Hi"}], 6)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    "offload", [["activations"], ["optimizer"], ["weights", "optimizer", "activations"]], ids=str
)
def test_offload(files, offload, method, tmp_path):
    model, data, adapter = files
    adapter = adapter if method == "lora" else None
    settings = {
        "parallel__offload": offload,
        "train__recompute": 1,
        "train__micro_tokens": 40,
        "train__method": method,
    }
    run_on_standin(train, job(model, data, tmp_path / "run", lora__init_from=adapter, **settings, **AUTO))
    assert_same(outcome(tmp_path / "run"), reference(model, ROWS, adapter))


@pytest.mark.parametrize("degrees", [(2, 2, 1, 0), (4, 1, 2, 3)])
def test_several_cards(files, degrees, tmp_path):
    model, data, adapter = files
    layout = {
        f"parallel__{key}": n
        for key, n in zip(("devices", "tensor", "pipeline", "zero"), degrees, strict=True)
    }
    settings = job(model, data, tmp_path / "run", lora__init_from=adapter, **layout, **AUTO)
    with torchrun_places(degrees[0], degrees[0]) as places, ThreadPoolExecutor(len(places)) as pool:
        list(
            pool.map(lambda place: run_on_standin(train_as_rank, settings, place, count=len(places)), places)
        )
    assert_same(outcome(tmp_path / "run"), reference(model, ROWS, adapter))


def test_sample_replies_are_the_cpus(files, tmp_path):
    settings = {"output__samples": 2, "output__sample_tokens": 4, "train__steps": 1}
    on_card = run_on_standin(train, job(*files[:2], tmp_path / "card", **settings, **AUTO))
    on_cpu = trimtab.train(job(*files[:2], tmp_path / "cpu", **settings, parallel__device="cpu"))
    taken = [json.loads((each.dir / "report.json").read_text())["samples"] for each in (on_card, on_cpu)]
    assert taken[0] == taken[1] and len(taken[0]) == 2


def test_a_tensor_left_on_the_cpu_fails(files, tmp_path):
    with pytest.raises(RuntimeError, match="same device"):
        run_on_standin(train_with_batches_left_behind, job(*files[:2], tmp_path / "run", **AUTO))


def test_resumed_state_is_placed(files, tmp_path):
    model, data, adapter = files
    settings = job(model, data, tmp_path / "run", lora__init_from=adapter, output__save_every=1, **AUTO)
    with pytest.raises(trimtab.TrimtabError, match="stopped"):
        run_on_standin(train_until_a_checkpoint, settings)
    run_on_standin(train, settings)
    assert_same(outcome(tmp_path / "run"), reference(model, ROWS, adapter))


def test_qlora_in_fp16_on_a_chip_without_bf16_or_fused_ops(files, tmp_path):
    model, data, adapter = files
    settings = {
        "model__quantize": "nf4",
        "lora__init_from": adapter,
        "optim__loss_scale": 256,
        "train__recompute": "full",
    }
    on_chip = job(model, data, tmp_path / "run", model__dtype="auto", **settings, **AUTO)
    result = run_on_standin(train, on_chip, chip="Ascend310P3")
    assert load_config(result.dir / "config.yaml").model.dtype == "fp16"
    expected = run(model, data, tmp_path / "cpu", **settings)
    assert outcome(result.dir).losses == pytest.approx(expected.losses, rel=torch.finfo(torch.float16).eps)

    with pytest.raises(trimtab.InputError, match="no bf16"):
        run_on_standin(
            train, on_chip | {"model.dtype": "bf16", "output.dir": tmp_path / "other"}, chip="Ascend310P3"
        )


def test_dropout_repeats_under_recompute_with_the_fused_ops(files, tmp_path):
    settings = {"model__dtype": "bf16", "lora__dropout": 0.3, "lora__init_from": files[2], **AUTO}
    for mode in ("none", "full"):
        run_on_standin(train, job(*files[:2], tmp_path / mode, train__recompute=mode, **settings))
    assert_same(outcome(tmp_path / "full"), outcome(tmp_path / "none"))


def test_running_out_of_memory_anyway_comes_with_the_plan_and_what_to_try(files, tmp_path):
    with pytest.raises(
        trimtab.DoesNotFitError, match=r"(?s)ran out of memory.*The plan was.*train.recompute=full"
    ):
        run_on_standin(train_beside_a_hog, job(*files[:2], tmp_path / "run", **AUTO))
