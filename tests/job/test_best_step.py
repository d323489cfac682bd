"""output.best, output.patience and the callback, in one go and across kills."""

import os
import re
import signal
import threading

import pytest
import torch
from live import before, in_step, running
from oracle import job, load, loss_of, outcome, write_job
from tiny import token_rows

import trimtab
from trimtab.job import loop
from trimtab.objectives import sft
from trimtab.scores.best import Standing, best_of, standings, without_gain

pytestmark = pytest.mark.usefixtures("untraced")
LOSSES = [5.0, 4.0, 3.0, 3.5, 3.2, 3.1, 2.0, 2.5, 2.6]  # by step


@pytest.fixture
def settings(files):
    return {
        "data__eval": files[1],
        "train__steps": 8,
        "optim__schedule": "constant",
        "output__eval_every": 1,
        "output__best": "eval_loss",
        "output__keep": 1,
    }


@pytest.fixture
def scripted(monkeypatch):
    losses = list(LOSSES)
    monkeypatch.setattr(sft, "evaluate", lambda engine, _: losses[engine.progress.step])
    return losses


def assert_weights_of_step(result, step, files, settings, tmp_path):
    plain = settings | {"train__steps": step, "output__best": None, "output__patience": 0}
    expected = trimtab.train(job(*files, tmp_path / f"plain-{step}", **plain))
    assert result.best_step == step
    torch.testing.assert_close(outcome(result.dir).weights, outcome(expected.dir).weights, atol=0, rtol=0)


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def test_the_first_evaluation_is_of_the_untrained_model(files, tmp_path, capsys):
    result = trimtab.train(
        job(*files, tmp_path / "run", data__eval=files[1], output__eval_every="epoch", train__epochs=2)
    )
    lines = [line for line in result.metrics if "eval_loss" in line]
    assert [line["step"] for line in lines] == [0, 3, 6] and result.metrics[0] == lines[0]
    assert lines[0]["eval_loss"] == pytest.approx(loss_of(load(files[0]), token_rows()).item(), abs=1e-4)
    assert (result.eval_losses, result.best_step) == ({"rows": lines[-1]["eval_loss"]}, None)
    assert (
        f"rows: eval_loss {lines[0]['eval_loss']:.4g} -> {lines[-1]['eval_loss']:.4g}"
        in capsys.readouterr().err
    )


def test_the_first_evaluation_is_shown_at_once_though_the_file_gets_it_last(files, tmp_path, capsys):
    result = trimtab.train(job(*files, tmp_path / "run", data__eval=files[1]))
    assert re.findall(r"^step (\d)/3 ", capsys.readouterr().err, re.MULTILINE) == [*"01233"]
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 0, 3]


@pytest.mark.sweep
def test_without_evaluations_on_the_way_line_n_is_still_step_n(files, tmp_path):
    path = write_job(
        tmp_path / "job.yaml", *files, tmp_path / "run", data__eval=files[1], output__save_every=1
    )
    with running("train", path, log=tmp_path / "log", prepare=in_step(2, kill)) as command:
        assert command.status() == -signal.SIGKILL, command.said
    lines = trimtab.train(path).metrics
    assert [line["step"] for line in lines] == [1, 2, 3, 0, 3]
    assert lines[3]["eval_loss"] == pytest.approx(loss_of(load(files[0]), token_rows()).item(), abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"parallel__devices": 2, "parallel__zero": 3, "train__method": "full"},
        {"parallel__devices": 4, "parallel__tensor": 2, "parallel__pipeline": 2},
    ],
)
def test_the_result_is_the_best_step(files, settings, scripted, layout, tmp_path):
    result = trimtab.train(job(*files, tmp_path / "run", **settings | layout))
    assert (result.steps, result.eval_losses, checkpoints(result.dir)) == (8, {"rows": 2.0}, [6, 8])
    assert_weights_of_step(result, 6, files, settings | layout, tmp_path)
    assert "the best step by eval_loss | 6 |" in (result.weights / "README.md").read_text()


def test_patience_ends_a_run_and_more_of_it_goes_on(files, settings, scripted, tmp_path, capsys):
    impatient = job(*files, tmp_path / "run", **settings, output__patience=2)
    result = trimtab.train(impatient)
    assert result.steps == 4 and "ends after step 4 of 8" in capsys.readouterr().err
    assert_weights_of_step(result, 2, files, settings, tmp_path)
    assert trimtab.train(impatient).best_step == 2 and "finished already" in capsys.readouterr().err
    assert_weights_of_step(trimtab.train(impatient, output={"patience": 4}), 6, files, settings, tmp_path)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.thinned(2)
@pytest.mark.parametrize(
    "prepare",
    [
        in_step(5, kill),
        before(loop, "save_checkpoint", lambda engine, *_: engine.progress.step == 2 and kill()),
    ],
    ids=["while patience runs out", "before the best is saved"],
)
def test_both_survive_a_kill(files, settings, scripted, prepare, tmp_path):
    settings |= {"output__patience": 3, "output__save_every": 4}
    path = write_job(tmp_path / "job.yaml", *files, tmp_path / "run", **settings)
    with running("train", path, log=tmp_path / "log", prepare=prepare) as command:
        assert command.status() == -signal.SIGKILL, command.said
    result = trimtab.train(path)
    assert [line["eval_loss"] for line in result.metrics if "eval_loss" in line] == LOSSES[:6]
    assert_weights_of_step(result, 2, files, settings, tmp_path)


@pytest.mark.sweep
def test_a_damaged_best_gives_way_to_the_next(files, settings, scripted, tmp_path, capsys):
    def damage(line):
        if line["step"] == 8:
            (tmp_path / "run/checkpoints/step-00000006/rank-00000.safetensors").write_bytes(b"")

    result = trimtab.train(job(*files, tmp_path / "run", **settings), callback=damage)
    assert "best step, 6, is damaged" in capsys.readouterr().err
    assert_weights_of_step(result, 8, files, settings, tmp_path)


def test_a_run_that_only_harms_says_so_and_keeps_the_start(files, settings, scripted, tmp_path, capsys):
    scripted[0] = 1.0
    result = trimtab.train(
        job(*files, tmp_path / "run", **settings | {"train__steps": 2}, train__method="full")
    )
    assert result.best_step == 0 and "the result is untrained" in capsys.readouterr().err
    torch.testing.assert_close(outcome(result.dir).weights, load(files[0]).state_dict(), atol=0, rtol=0)


def test_standings_are_means_over_sets_and_the_loss_breaks_a_tie():
    def line(step, loss, exact):
        return {"step": step, "eval_loss": loss, "scores": {"exact": exact}}

    lines = [line(0, 4, 0), line(0, 2, 0), {"step": 1, "loss": 0}, line(1, 2, 1), line(1, 2, 0)]
    lines += [line(2, 1, 0.5), line(2, 1, 0.5), line(3, None, 0), line(3, 0, 0.8)]
    history = standings(lines)
    assert history[1] == Standing(1, {"exact": 0.5, "eval_loss": 2})
    assert best_of(history, "exact").step == best_of(history, "eval_loss").step == 2
    assert [without_gain(history, "exact", 0), without_gain(history, "eval_loss", 0)] == [2, 1]
    assert without_gain(history, "eval_loss", 1) == 3


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"data__eval": None}, "needs rows that are held out"),
        ({"output__best": "eval-loss"}, "Did you mean eval_loss"),
        ({"output__best": None, "output__patience": 2}, "needs a figure to watch"),
    ],
)
def test_mistakes(files, settings, changes, told, tmp_path):
    with pytest.raises(trimtab.InputError, match=told):
        trimtab.train(job(*files, tmp_path / "run", **settings | changes))


@pytest.mark.thinned(2)
@pytest.mark.parametrize("devices", [2, 1])
def test_a_callback_runs_in_the_caller_and_loses_nothing_if_it_fails(files, devices, tmp_path):
    seen, unpicklable = [], threading.Lock()

    def callback(line):
        with unpicklable:
            seen.append(line)
        return 1 / (line["step"] - 2)

    given = job(*files, tmp_path / "run", data__eval=files[1], parallel__devices=devices)
    told = r"callback, at step 2, raised ZeroDivisionError.*test_best_step.py, line \d+\)\n.*step 2, with a checkpoint"
    with pytest.raises(trimtab.TrimtabError, match=told):
        trimtab.train(given, callback=callback)
    assert trimtab.train(given, callback=callback).metrics == seen
