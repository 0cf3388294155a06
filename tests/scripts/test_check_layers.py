import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"


def check(root, source, name, target):
    """Checks a tree in which `source` includes `target` as `name`."""
    for path, text in ((target, ""), (source, f'#include <vector>\n#include "{name}"\n')):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "name", "target"),
    [
        ("src/ep/a.cpp", "comm/b.hpp", "src/comm/b.hpp"),
        ("src/base/a.cpp", "tilewire/types.h", "include/tilewire/types.h"),
        ("src/devices/cpu/a.cpp", "devices/cpu/b.hpp", "src/devices/cpu/b.hpp"),
        ("src/api/a.cpp", "tilewire.h", "include/tilewire.h"),
        ("cli/a.cpp", "tilewire.hpp", "include/tilewire.hpp"),
        ("bench/a.cpp", "harness/b.hpp", "cli/harness/b.hpp"),
    ],
)
def test_an_include_that_points_down_passes(tmp_path, source, name, target):
    run = check(tmp_path, source, name, target)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("source", "name", "target"),
    [
        ("src/comm/a.cpp", "ep/b.hpp", "src/ep/b.hpp"),
        ("src/comm/a.cpp", "../ep/b.hpp", "src/ep/b.hpp"),
        ("src/ep/a.cpp", "tilewire.h", "include/tilewire.h"),
        ("src/devices/cpu/a.cpp", "devices/cuda/b.hpp", "src/devices/cuda/b.hpp"),
        ("src/transports/shm/a.cpp", "bootstrap/b.hpp", "src/bootstrap/b.hpp"),
        ("include/tilewire/kernels/a.hpp", "base/b.hpp", "src/base/b.hpp"),
        ("python/ext/a.cpp", "base/b.hpp", "src/base/b.hpp"),
        ("python/ext/a.cpp", "harness/b.hpp", "cli/harness/b.hpp"),
        ("bench/a.cpp", "run/b.hpp", "cli/run/b.hpp"),
        ("cli/a.cpp", "../tests/b.hpp", "tests/b.hpp"),
    ],
)
def test_any_other_include_is_reported_with_its_line(tmp_path, source, name, target):
    run = check(tmp_path, source, name, target)
    assert run.returncode == 1
    assert f"{source}:2: includes {target}" in run.stdout


def test_a_source_outside_every_layer_is_reported(tmp_path):
    run = check(tmp_path, "src/new/a.cpp", "base/b.hpp", "src/base/b.hpp")
    assert run.returncode == 1
    assert "src/new/a.cpp: is in no layer" in run.stdout
