"""Runs the `tilewire` program under test."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("TILEWIRE_PROGRAM", ROOT / "build/bin/tilewire")).resolve()
PATIENCE = 60  # Seconds. Only a hang takes this long.


def environment(**extra):
    """Without the caller's job, and without the program on PATH."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TILEWIRE_", "OMP_", "OMPI_", "SLURM_", "PMI_"))
    }
    return inherited | {"PATH": os.defpath} | extra


def command(*arguments):
    return [str(word) for word in (PROGRAM, *arguments)]


def tilewire(*arguments, env=None, stdin="", **options):
    return subprocess.run(
        command(*arguments),
        env=environment(**(env or {})),
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PATIENCE,
        **options,
    )


def output(*arguments, **options):
    result = tilewire(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def json_output(*arguments, **options):
    return json.loads(output(*arguments, **options))
