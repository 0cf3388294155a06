#!/usr/bin/env bash
# check.sh MODEL VERDICT [MACRO]: searches all states of MODEL with Spin, and passes if the search
# is complete and its output has VERDICT.
set -euo pipefail
model=$(realpath "$1") verdict=$2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

spin -a ${3:+"-D$3"} "$model"
"${CC:-cc}" -w -DSAFETY -DMEMLIM=1024 pan.c -o pan
# A search ends at its first error, so one for a failed assertion must pass deadlocks by (-E).
options=(-n -w20)
if [[ $verdict == *assertion* ]]; then options+=(-E); fi
./pan "${options[@]}" | tee output
if grep -E 'depth too small|MEMLIM bound|out of memory' output; then exit 1; fi
grep -qF "$verdict" output
