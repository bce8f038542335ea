#!/bin/sh
# Builds a virtual environment from uv.lock, on the newest TFX stack that this machine can run.
#   scripts/environment.sh [FOLDER]      STACK=current|fallback or PYTHON=/path overrides the choice
#   scripts/environment.sh --stacks      lists the stacks that this system's libraries allow
set -eu
cd "$(dirname "$0")/.."
tools=${TOOLS:-$PWD/.tools}

fail() {
    printf '%s\n' "$@" >&2
    exit 2
}

# TFX's native wheels decide: 1.21 needs glibc 2.39 or macOS on Arm, and 1.16 x86-64 Linux.
stacks() {
    case "$(uname -s) $(uname -m)" in
        "Darwin arm64") echo current ;;
        "Linux x86_64")
            minor=$(getconf GNU_LIBC_VERSION 2>/dev/null | cut -d. -f2)
            if [ "${minor:-0}" -ge 39 ]; then echo current fallback; elif [ -n "$minor" ]; then echo fallback; fi
            ;;
    esac
}

versions() {
    if [ "$1" = current ]; then echo 3.11 3.12 3.13; else echo 3.10; fi
}

# pyenv's inactive versions are on no PATH, and its shims exist without running.
find_python() {
    for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python "$tools/python$1/bin/python"; do
        "$candidate" -c 'import sqlite3, ssl, sys; print(sys.executable)' 2>/dev/null && return
    done
    return 1
}

find_uv() {
    if uv --version >/dev/null 2>&1; then
        command -v uv
        return
    fi
    if ! "$tools/uv/bin/uv" --version >/dev/null 2>&1; then
        echo "Installing uv into $tools" >&2
        { "$1" -m venv --clear "$tools/uv" && "$tools/uv/bin/pip" install --quiet 'uv>=0.9'; } >&2 || return 1
    fi
    echo "$tools/uv/bin/uv"
}

fetch_python() {
    echo "No suitable Python is installed; fetching Python $1" >&2
    for conda in micromamba mamba conda; do
        command -v $conda >/dev/null || continue
        $conda create --quiet --yes --prefix "$tools/python$1" --override-channels --channel conda-forge \
            "python=$1" >&2 && find_python "$1" && return
    done
    uv=$(find_uv python3) && "$uv" python install "$1" >&2 && "$uv" python find "$1"
}

choose_python() {
    for stack in $1; do
        for version in $(versions "$stack"); do find_python "$version" && return; done
    done
    fetch_python "$(versions "${1%% *}" | cut -d' ' -f1)"
}

if [ "${1:-}" = --stacks ]; then
    stacks
    exit
fi

allowed=${STACK:-$(stacks)}
[ -n "$allowed" ] || fail "TFX has no build for this system ($(uname -sm))." \
    "Use x86-64 Linux with glibc (Debian 12, Ubuntu 22.04 or later), macOS on Arm, or WSL 2 on Windows."
wanted=$(versions "${allowed%% *}" | cut -d' ' -f1)
python=${PYTHON:-$(choose_python "$allowed")} || fail "On this system Maskline needs Python $wanted, and none was found." \
    "Install it, for example with 'uv python install $wanted' or 'pyenv install $wanted', and run this again."
uv=$(find_uv "$python") || fail "uv could not be installed with $python." \
    "Install uv (https://docs.astral.sh/uv/), or the python3-venv package, and run this again."

echo "Building ${1:-.venv} with $("$python" --version)" >&2
UV_PROJECT_ENVIRONMENT=${1:-.venv} "$uv" sync --quiet --frozen --python "$python" ||
    fail "The install failed; the reason is above. TFX compiles one small package, so it needs a C++ compiler" \
        "and Python's headers (on Debian and Ubuntu: apt-get install g++ python3-dev)."
# uv leaves an editable package uncompiled, and Python may be told never to store bytecode.
"${1:-.venv}/bin/python" -m compileall -q maskline maskline/pipeline/ maskline/components/ maskline/modules/
