"""Runs clang-tidy on the sources of a build tree, and skips those that have passed before.

A pass is remembered under a digest of all that decides it: clang-tidy, its settings, the compiler's
flags and the contents of every file included. The checkout's path is not part of that.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewire" / "tidy"


def output_of(command: list[str], directory: str) -> str:
    return subprocess.check_output(command, cwd=directory, text=True)


def digest(entry: dict[str, str], tidy: list[str]) -> str:
    compiler = shlex.split(entry["command"])
    output = compiler.index("-o")
    del compiler[output : output + 2]
    rule = output_of([*compiler, "-M"], entry["directory"])
    included = shlex.split(rule.replace("\\\n", " "))[1:]
    facts = [
        *tidy,
        *compiler,
        output_of([*tidy, "--version"], entry["directory"]),
        output_of([*tidy, "--dump-config"], entry["directory"]),
        *(hashlib.sha256(Path(entry["directory"], f).read_bytes()).hexdigest() for f in included),
    ]
    return hashlib.sha256("\0".join(facts).replace(str(ROOT), "").encode()).hexdigest()


def passes(entry: dict[str, str], build: Path) -> bool:
    source = Path(entry["file"])
    # The flags are g++'s, and clang does not know them all.
    tidy = ["clang-tidy", "--quiet", f"-p={build}", "--extra-arg=-Wno-error", str(source)]
    # Left alone, clang would read the system's standard library, which may be an older one.
    runtime = output_of([entry["command"].split()[0], "-print-libgcc-file-name"], str(build))
    tidy.append(f"--extra-arg=--gcc-install-dir={Path(runtime.strip()).resolve().parent}")
    if source.suffix == ".c":
        tidy.append(r"--header-filter=\.h$")
    passed = CACHE / digest(entry, tidy)
    if passed.exists():
        return True
    run = subprocess.run(tidy, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(f"{source.relative_to(ROOT)} fails:\n{run.stdout}{run.stderr}", flush=True)
        return False
    print(f"{source.relative_to(ROOT)} passes", flush=True)
    passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build tree")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="only sources in these")
    arguments = parser.parse_args()
    build = arguments.build.resolve()

    entries = {
        source: entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if (source := Path(entry["file"])).suffix in (".c", ".cpp", ".cc")
        and any(source.is_relative_to(path.resolve()) for path in arguments.paths)
        and not any(source.is_relative_to(other) for other in (build, ROOT / ".venv"))
    }
    if not entries:
        parser.error(f"{build} compiles no source in {' '.join(map(str, arguments.paths))}")
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = list(pool.map(lambda entry: passes(entry, build), entries.values())).count(False)
    print(f"clang-tidy: {failed} of {len(entries)} sources have findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
