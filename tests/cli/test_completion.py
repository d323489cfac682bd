"""What Tab offers, and what real shells make of it. zsh and fish are tried where they are installed."""

import os
import pty
import select
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from trimtab.cli.commands import app

FILES, NO_FILES = "files", "words"
SECTIONS = "model. data. objective. lora. train. optim. parallel. sample. output."


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        ("tr", NO_FILES, "train"),
        ("compl", NO_FILES, "completion"),
        ("--v", NO_FILES, "--version"),
        ("nothing ", NO_FILES, ""),
        ("train ", FILES, SECTIONS),
        ("train job.yaml ", NO_FILES, SECTIONS),
        ("plan --hardware 910B --json ", FILES, SECTIONS),
        ("train lora.r", FILES, "lora.rank= lora.rslora= lora.rank_pattern="),
        ("train model.dtype=", NO_FILES, "auto fp32 bf16 fp16"),
        ("train parallel.offload=a", NO_FILES, "auto activations"),
        ("train data.shuffle=", NO_FILES, "true false prefixes"),
        ("train optim.bits=", NO_FILES, "32 8"),
        ("train data.path=", FILES, ""),
        ("train lora.rank=", NO_FILES, ""),
        ("train no.key=", NO_FILES, ""),
        ("plan --h", NO_FILES, "--hardware --help"),
        ("eval --adapter ", FILES, ""),
        ("chat run --device c", NO_FILES, "cpu cuda"),
        ("chat run --device=n", NO_FILES, "npu"),
        ("chat run --prompt ", NO_FILES, ""),
        ("merge run ", FILES, ""),
        ("convert in ", FILES, ""),
        ("convert in out model.tok", NO_FILES, "model.tokenizer="),
        ("launch --devices 2 train.py --", FILES, ""),
        ("completion ", NO_FILES, "bash zsh fish"),
    ],
)
def test_offers(line, kind, words):
    first, *rest = CliRunner().invoke(app, ["complete", "--", *line.split(" ")]).stdout.splitlines()
    assert (first, [each.partition("\t")[0] for each in rest]) == (kind, words.split())


def test_another_shell_is_refused():
    assert "bash, zsh, fish" in str(CliRunner().invoke(app, ["completion", "csh"]).exception)


SHELLS = {
    "bash": (["--norc", "--noprofile", "-i"], "source ./script"),
    "zsh": (["-f", "-i"], "autoload -U compinit; compinit -u -D; source ./script"),
    "fish": (["--no-config", "-i"], "source ./script"),
}
# The program answers Tab as trimtab does, and otherwise shows the words that it was given.
PROGRAM = f"""#!/bin/sh
if [ "$1" = complete ]; then exec '{sys.executable}' -m trimtab "$@"; fi
printf '<%s>' "$@" END
"""


@pytest.mark.parametrize("shell", SHELLS)
def test_a_real_shell_completes_a_line(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(CliRunner().invoke(app, ["completion", shell]).stdout)
    (tmp_path / "trimtab").write_text(PROGRAM)
    (tmp_path / "trimtab").chmod(0o755)
    for name in ("my job.yaml", "rows.jsonl"):
        (tmp_path / name).touch()
    options, setup = SHELLS[shell]
    keys = "trimtab pl\tmy\tmod\tdt\tb\tdata.path=ro\t--js\t"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)

    screen, device = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    process = subprocess.Popen(
        [shell, *options], cwd=tmp_path, env=environment, preexec_fn=lambda: os.login_tty(0), **streams
    )
    try:
        for line in (f"{setup}; trimtab", keys):
            shown = b""
            os.write(screen, f"{line}\n".encode())
            while b"<END>" not in shown:
                assert select.select([screen], [], [], 30)[0], shown
                shown += os.read(screen, 4096)
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(device)
    assert b"<plan><my job.yaml><model.dtype=bf16><data.path=rows.jsonl><--json><END>" in shown
