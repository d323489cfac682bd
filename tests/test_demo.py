import json
from pathlib import Path

import pytest
from tiny import VOCAB
from tiny_tokenizer import build_tokenizer

from trimtab.config import load_config
from trimtab.data import load_corpus

DEMO = Path(__file__).parents[1] / "examples/demo"


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(DEMO.parents[1])


def texts(name, turn):
    lines = (DEMO / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"][turn]["content"].lower() for line in lines]


def test_the_job_and_its_data_load():
    data = load_config(DEMO / "job.yaml").data
    corpus = load_corpus(data, build_tokenizer(), vocab_size=VOCAB, context=None, seed=0)
    assert len(corpus.train) == len(texts("train", 1))
    assert len(corpus.evals["held_out"]) == len(texts("held_out", 1))
    assert corpus.train.supervised.all()


@pytest.mark.parametrize("turn", [1, 2], ids=["prompt", "reply"])
def test_nothing_held_out_is_trained_on(turn):
    assert not set(texts("held_out", turn)) & set(texts("train", turn))
