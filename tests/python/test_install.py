"""What pip installs runs the main job, away from the checkout and from development packages."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from jobs import ROOT, run

BUILD_SECONDS = 900
pytestmark = pytest.mark.timeout(2 * BUILD_SECONDS)


def run_in(directory, *command, **variables):
    return run(command, BUILD_SECONDS, cwd=directory, PYTHONPATH=None, **variables)


def install_and_run_main_job(requirement, directory):
    venv = directory / "venv"
    run_in(directory, sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    run_in(directory, *pip, "install", "--no-compile", requirement)
    shutil.copy(ROOT / "examples" / "moe_layer.py", directory)

    # Nothing but the environment is on PATH, so there is no compiler either.
    for launcher in (["tilewire"], ["python", "-m", "tilewire"]):
        job = [*launcher, "run", "-n", 2, "--", "python", "moe_layer.py"]
        assert run_in(directory, *job, PATH=venv / "bin").count("the output is right") == 2

    program = venv / "bin" / "tilewire"
    assert program.read_bytes().startswith(b"\x7fELF")
    for binary in (program, *venv.glob("lib/*/site-packages/tilewire/_core*.so")):
        found = re.findall(r"(\S+) => (\S+)", run_in(directory, "ldd", binary))
        outside = {name.split(".")[0] for name, path in found if not path.startswith(str(venv))}
        assert outside <= {"libc", "libm", "libdl", "libgcc_s", "libstdc++"}


def test_an_old_highway_is_named_until_it_is_replaced(tmp_path):
    def configure(version):
        (tmp_path / "libhwy.pc").write_text(f"Name: libhwy\nDescription:\nVersion: {version}\n")
        return subprocess.run(
            ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DTILEWIRE_CLI=OFF"],
            env={**os.environ, "PKG_CONFIG_PATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    old = configure("0.17.0")
    assert old.returncode != 0
    assert "Highway (libhwy) 1.0 or newer, but found 0.17.0" in " ".join(old.stderr.split())
    new = configure("1.0.0")
    assert new.returncode == 0, new.stderr


@pytest.mark.full
def test_a_wheel_is_self_contained(tmp_path):
    run_in(tmp_path, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = " ".join(archive.namelist())
    for part in ("_core.pyi", "py.typed", "licenses/LICENSE", "third-party/nanobind"):
        assert part in names
    install_and_run_main_job(wheel, tmp_path)


@pytest.mark.full
def test_a_git_url_installs(tmp_path):
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
    if head.returncode != 0:
        pytest.skip("needs a git checkout")
    install_and_run_main_job(f"git+{ROOT.as_uri()}@{head.stdout.strip()}", tmp_path)
