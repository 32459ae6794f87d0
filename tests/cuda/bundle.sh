#!/usr/bin/env bash
# bundle.sh PYTHON FILE: packs towline, built for that Python, with all that its GPU tests and
# benchmarks need. The machine that runs it needs the same version of Python, a C library as new as
# this machine's, NumPy and the NVIDIA driver.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1 file=$(realpath -m "$2") most=$((64 << 20))
if ! "$python" -c '' 2>/dev/null; then # pyenv has it, but has not selected it.
    PYENV_VERSION=$(pyenv whence "$python" | tail -n 1)
    export PYENV_VERSION
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/towline-cuda

mkdir -p "$bundle/tests" "$(dirname "$file")"
"$python" -m pip wheel --quiet --disable-pip-version-check --wheel-dir "$bundle/wheels" \
    . pytest pytest-timeout
rm "$bundle"/wheels/numpy-*.whl # It would hide the machine's own, which its CuPy was built for.
cp -r pyproject.toml bench "$bundle"
cp -r tests/conftest.py tests/harness tests/cuda "$bundle/tests"
mv "$bundle/tests/cuda/run.sh" "$bundle/run"
printf 'test-cuda:\n\t./run test\n' >"$bundle/Makefile"
tar --create --exclude __pycache__ --file "$file" --directory "$work" towline-cuda

size=$(stat --format %s "$file")
echo "$file has $((size >> 20)) MiB"
if ((size > most)); then
    echo "That is more than $((most >> 20)) MiB." >&2
    exit 1
fi
