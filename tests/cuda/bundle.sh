#!/usr/bin/env bash
# bundle.sh PYTHON FILE: packs towline, built for that Python, with all that its GPU tests and
# benchmarks need. The machine that runs it needs the same version of Python, a C library as new as
# this machine's, and the NVIDIA driver.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1 file=$(realpath -m "$2") most=$((64 << 20))
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/towline-cuda

mkdir -p "$bundle/tests" "$(dirname "$file")"
"$python" -m pip wheel --quiet --disable-pip-version-check --wheel-dir "$bundle/wheels" \
    '.[cuda]' pytest pytest-timeout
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
