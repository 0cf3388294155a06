# shellcheck shell=bash
# What the scripts share. Sourcing this moves to the root of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# What the library and the program need to build, besides GCC 16 and CMake 4.4.
# shellcheck disable=SC2034  # read by the scripts
BUILD_PACKAGES=(ninja-build ccache pkg-config libfmt-dev libhwy-dev libsodium-dev libucx-dev
  libcli11-dev nlohmann-json3-dev libhwloc-dev)

# Paths in the checkout count as relative, so a second checkout reuses the objects of the first.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

# stage TITLE: prints a heading with the time so far.
stage() {
  printf '\n== %s (%d:%02d)\n' "$1" $((SECONDS / 60)) $((SECONDS % 60))
}

# check TITLE COMMAND...: a stage whose failure stops nothing, but is kept for `conclude`.
failed_checks=()
check() {
  stage "$1"
  "${@:2}" || failed_checks+=("$1")
}

# conclude: fails, and names them, if any checks did.
conclude() {
  ((${#failed_checks[@]})) || { stage "All passed" && return; }
  stage "FAILED"
  printf '  %s\n' "${failed_checks[@]}"
  return 1
}

# need_packages PACKAGE...: installs those that are missing.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. Needed: $*" >&2
    return
  fi
  local package missing=() sudo=()
  for package; do
    dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
      grep -x installed >/dev/null || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}"
}

# need_venv [GROUP...]: makes and activates .venv, with the dependency group "test" of
# pyproject.toml and any others named, such as "torch" or "lint".
need_venv() {
  need_packages python3-dev python3-venv
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  local group
  for group in test "$@"; do
    cmp -s pyproject.toml ".venv/$group.installed" && continue
    echo "Installing the Python group \"$group\" into .venv"
    pip install --quiet --disable-pip-version-check 'pip>=25.1' # for --group
    pip install --quiet --disable-pip-version-check --no-compile --group "$group"
    cp pyproject.toml ".venv/$group.installed"
  done
}

# need_developer_tools: all that the tests and linters need, and DEVELOPER_OPTIONS, with which CMake
# builds every part.
need_developer_tools() {
  need_packages "${BUILD_PACKAGES[@]}" libgtest-dev librapidcheck-dev libopenmpi-dev openmpi-bin \
    libtbb-dev git make shellcheck spin iproute2
  need_venv lint
  # shellcheck disable=SC2034  # read by the scripts
  DEVELOPER_OPTIONS=(-DCMAKE_BUILD_TYPE=Release -DTILEWIRE_WERROR=ON -DTILEWIRE_TESTS=ON
    -DTILEWIRE_BENCH=ON -DTILEWIRE_PYTHON=ON "-DPython_EXECUTABLE=$VIRTUAL_ENV/bin/python")
}

# configure_tree DIR [CMAKE_ARGUMENT...]
configure_tree() {
  local directory=$1 generator=(-G Ninja)
  shift
  # CMake refuses to change the generator of a tree that the user configured.
  [[ ! -e $directory/CMakeCache.txt ]] || generator=()
  cmake -S . -B "$directory" "${generator[@]}" --log-level=WARNING "$@"
}

# build_tree DIR [CMAKE_ARGUMENT...]: configures, and builds BUILD_TARGET or else everything.
build_tree() {
  configure_tree "$@"
  cmake --build "$1" --parallel "$(nproc)" --target "${BUILD_TARGET:-all}"
}
