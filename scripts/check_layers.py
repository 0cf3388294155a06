"""Checks that includes point down the layers only, and that each C or C++ source is in a layer."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. A part may include itself and the layers below, but not its siblings.
LAYERS = [
    ["include/tilewire/types.h"],
    ["src/base"],
    ["include/tilewire/kernels"],
    ["include/tilewire/host", "include/tilewire/cuda"],
    ["src/devices/*", "src/transports/*", "src/bootstrap"],
    ["src/comm"],
    ["src/ep", "src/scheduler"],
    ["include/tilewire.h"],
    ["include/tilewire.hpp", "src/api"],
    ["include/tilewire/launch.hpp"],
    ["include/tilewire/cuda/launch.cuh"],
    ["python", "cli", "examples"],
    ["bench"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}

# What is installed, and what stands in for users' code, includes only what is installed.
ONLY_PUBLIC = ("include", "python", "cli", "examples", "bench")
# The exception: the comparisons share the program's measuring harness.
HARNESS = ("bench", "cli/harness")

SEARCH_PATH = ["include", "src", "cli", "python", "bench"]
SUFFIXES = {".h", ".hpp", ".c", ".cc", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def locate(path: Path) -> tuple[Path, int] | None:
    """The part that `path` is in, and its level."""
    for part in (path, *path.parents):
        for name in (str(part), f"{part.parent}/*"):
            if name in LEVELS:
                return part, LEVELS[name]
    return None


def resolve(root: Path, source: Path, name: str) -> Path | None:
    """The project's file that `source` means by `name`, or None for a system header."""
    for directory in (str(source.parent), source.parts[0], *SEARCH_PATH, "."):
        candidate = Path(os.path.normpath(Path(directory, name)))
        if (root / candidate).is_file():
            return candidate
    return None


def objection(source: Path, target: Path) -> str | None:
    here, there = locate(source), locate(target)
    if here is None or there is None:
        return "which is in no layer"
    if here == there or (source.is_relative_to(HARNESS[0]) and target.is_relative_to(HARNESS[1])):
        return None
    if source.parts[0] in ONLY_PUBLIC and target.parts[0] != "include":
        return "which is not a public header"
    if there[1] >= here[1]:
        return f"but {there[0]} is not below {here[0]}"
    return None


def violations(root: Path) -> Iterator[str]:
    for top in sorted({Path(part).parts[0] for part in LEVELS}):
        for file in sorted((root / top).rglob("*")):
            if file.suffix not in SUFFIXES:
                continue
            source = file.relative_to(root)
            if locate(source) is None:
                yield f"{source}: is in no layer"
                continue
            for number, line in enumerate(file.read_text().splitlines(), 1):
                include = INCLUDE.match(line)
                target = include and resolve(root, source, include[1])
                if target and (reason := objection(source, target)):
                    yield f"{source}:{number}: includes {target}, {reason}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).parent.parent)
    found = list(violations(parser.parse_args().root))
    print("\n".join(found) or "All includes point down.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
