#!/usr/bin/env bash
# The bundle's entry. It needs no network, and installs nothing outside this folder.
#
#   ./run test [PYTEST ARGUMENTS]   the tests, on the GPU
#   ./run test-driver [...]         those that need only the driver
#   ./run test-libraries [...]      the others, of torch, CuPy and JAX
#   ./run stand-in [...]            the tests on the stand-in driver, which needs a C compiler
#   ./run bench [ARGUMENTS]         towline bench --device cuda
#   ./run compare [ARGUMENTS]       row P23 of bench/compare.py
set -euo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}

if [ ! -d site ]; then
    for wheel in wheels/*.whl; do
        "$python" -m zipfile --extract "$wheel" site.partial
    done
    mv site.partial site
fi
export PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
pytest=("$python" -m pytest -p pytest_timeout)
on_gpu=(env TOWLINE_TEST_GPU=1 "${pytest[@]}" -m 'not stand_in')
libraries=tests/cuda/test_gpu_libraries.py

case ${1:-} in
test) exec "${on_gpu[@]}" tests/cuda "${@:2}" ;;
test-driver) exec "${on_gpu[@]}" tests/cuda --ignore "$libraries" "${@:2}" ;;
test-libraries) exec "${on_gpu[@]}" "$libraries" "${@:2}" ;;
stand-in) exec "${pytest[@]}" tests/cuda "${@:2}" ;;
bench) exec "$python" -m towline bench --device cuda "${@:2}" ;;
compare) exec "$python" bench/compare.py P23 "${@:2}" ;;
*) sed -n '2,9s/^# \?//p' "$(basename "$0")" >&2 && exit 2 ;;
esac
