"""Settings, and the mistakes that are refused before any weight is read."""

import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
from tiny import token_rows, write_model, write_rows

import trimtab
from trimtab.config import dump_yaml, load_config, parse_overrides
from trimtab.data.formats import FORMATS

LEAST = {"model.path": "m", "data.path": "d"}


def test_words_override_a_file_and_values_are_yaml(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: {path: m}\ndata.path: d\noptim:\n  lr: 1e-3\n  eps: 1e-6\nlora:\n"
    )
    words = [
        "optim.lr=2e-5",
        "lora.targets=[q_proj,v_proj]",
        "data.path=*.json",
        "parallel.memory=3GiB",
        "output.dir=1e3",
    ]
    config = load_config(tmp_path / "job.yaml", parse_overrides(words))
    assert (config.optim.lr, config.optim.eps) == (2e-5, 1e-6)
    assert config.lora.targets == ("q_proj", "v_proj")
    assert (config.data.path, config.parallel.memory) == (("*.json",), 3 * 2**30)

    (tmp_path / "again.yaml").write_text(dump_yaml(config))
    assert load_config(tmp_path / "again.yaml") == config
    with pytest.raises(pydantic.ValidationError):
        config.optim.lr = 1


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("lora.rnak=8", "Did you mean lora.rank"),
        ("learning_rate=1", "Did you mean optim.lr"),
        ("optim.schedule=cosin", "Did you mean cosine"),
        ("lora.rank=true", "lora.rank cannot be True"),
        ("train.batch_size=0", "train.batch_size cannot be 0"),
        ("optim.lr=.nan", "optim.lr cannot be nan"),
        ("parallel.memory=8", "such as 3GiB"),
        ("data.eval=1.5", "fraction below 1"),
        ("lora.targets=[q_proj", "not a YAML value"),
        ("lora=8", "is a section"),
        ("output.tensorboard=logs", "true or false"),
        ("optim.min_lr=1", "above optim.lr"),
    ],
)
def test_mistakes(word, told):
    with pytest.raises(trimtab.InputError, match=told):
        load_config(LEAST, parse_overrides([word]))


@pytest.mark.parametrize(
    ("text", "told"), [("a: 1\na: 2\n", "line 2: 'a' is given twice"), ("[1]", "must hold sections")]
)
def test_bad_files(text, told, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(trimtab.InputError, match=told):
        load_config(tmp_path / "job.yaml")


@pytest.mark.parametrize("suffix", sorted(FORMATS.keys() - {".json", ".txt", ".md"}))  # those may be jobs
def test_data_in_the_place_of_a_job_is_named_as_data(suffix):
    with pytest.raises(trimtab.InputError, match=f"Write data.path=rows{suffix}"):
        load_config(f"rows{suffix}")


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"lora.targets": ["q_proj", "v_prj"]}, "v_prj matches no linear layer. Did you mean v_proj"),
        ({"lora.targets": ["lm_head"]}, "lora.also_train"),
        ({"lora.also_train": ["lm_haed"]}, "Did you mean lm_head"),
        ({"lora.layers": [2]}, "no layer 2"),
        ({"model.overrides": {"rms_norm_epz": 1}}, "Did you mean rms_norm_eps"),
    ],
)
def test_mistakes_about_the_model_need_no_weights(settings, told, tmp_path):
    model = write_model(tmp_path / "model")
    Path(model, "model.safetensors").unlink()
    with pytest.raises(trimtab.InputError, match=told):
        trimtab.train(
            {"model.path": model, "data.path": write_rows(tmp_path / "rows.jsonl", token_rows())}, **settings
        )


def test_reading_settings_imports_no_torch():
    check = "import sys, trimtab.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60, check=False).returncode == 0
