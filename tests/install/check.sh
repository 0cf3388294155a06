#!/usr/bin/env bash
# check.sh TEST BUILD_DIRECTORY: installs to a scratch prefix, moves it, and runs one test on it.
set -euo pipefail

examples=$(realpath "$(dirname "$0")/../../examples")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/moved
"$CMAKE" --install "$2" --prefix "$scratch/installed"
mv "$scratch/installed" "$prefix"
cd "$scratch"

# On each device: alone, and as three ranks under the installed program.
runs_right() {
  local -x TILEWIRE_DEVICE
  for TILEWIRE_DEVICE in cpu sim; do
    "$1" | grep 'rank 0 of 1: .* are right'
    "$prefix/bin/tilewire" run -n 3 -- "$1" | tee output
    [[ $(grep -c 'of 3: .* are right' output) == 3 ]]
  done
}

examples_build_and_run_through_find_package() {
  "$CMAKE" -S "$examples" -B build -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_EXTENSIONS=OFF
  "$CMAKE" --build build
  runs_right build/dispatch_combine
  runs_right build/ring
  runs_right build/all_reduce
  runs_right build/notify
  runs_right build/deferred_copy
}

c_example_builds_as_strict_c99_through_pkg_config() {
  # With no other package in sight.
  export PKG_CONFIG_LIBDIR=$prefix/$LIBDIR/pkgconfig PKG_CONFIG_PATH=
  local flags
  read -ra flags < <(pkg-config --cflags --libs tilewire)
  "$CC" -std=c99 -pedantic-errors -Wall -Wextra -Wconversion -Wstrict-prototypes -Werror \
    "$examples/dispatch_combine.c" "${flags[@]}" -Wl,-rpath,"$prefix/$LIBDIR" -o example
  runs_right ./example
}

# Builds the program on a page of the docs as ./pass.
build_program_of() {
  # shellcheck disable=SC2016  # the backquotes are Markdown's
  sed -n '/^```cpp$/,/^```$/{/^```/!p}' "$examples/../docs/$1" >pass.cpp
  "$CXX" -std=c++17 -Wall -Wextra -Werror pass.cpp -I"$prefix/include" -L"$prefix/$LIBDIR" \
    -ltilewire -Wl,-rpath,"$prefix/$LIBDIR" -o pass
}

the_page_on_queue_pairs_shows_a_program() {
  build_program_of queue-pairs.md
  "$prefix/bin/tilewire" run -n 3 -- ./pass
  TILEWIRE_DEVICE=sim "$prefix/bin/tilewire" run -n 3 -- ./pass
}

the_page_on_kernels_shows_a_program_and_its_stale_read() {
  build_program_of kernels.md
  local run=("$prefix/bin/tilewire" run -n 2 -- ./pass) line drop
  "${run[@]}"
  TILEWIRE_DEVICE=sim "${run[@]}"
  line=$(grep -n core.invalidate pass.cpp | cut -d: -f1)
  drop=TILEWIRE_SIM_DROP=invalidate@pass.cpp:$line
  grep -F "$drop" "$examples/../docs/kernels.md"
  env TILEWIRE_DEVICE=sim "$drop" "${run[@]}" 2>errors && return 1
  grep "stale read at pass.cpp:$((line + 1))" errors
}

library_exports_exactly_the_functions_of_the_header() {
  sed -nE 's/^TW_API [^(]*\b(tw_\w+)\(.*/\1/p' "$prefix/include/tilewire.h" | sort >declared
  # A symbol of type A is the name of a version.
  nm --dynamic --defined-only "$prefix/$LIBDIR/libtilewire.so" |
    awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort >exported
  [[ -s declared ]]
  diff declared exported
}

"$1"
