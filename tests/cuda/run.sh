#!/usr/bin/env bash
# The bundle's entry. It needs no network, and installs nothing outside this folder.
#
#   ./run test [PYTEST ARGUMENTS]   the tests, on the GPU
#   ./run stand-in [...]            the same on the stand-in driver, which needs a C compiler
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
pytest=("$python" -m pytest -p pytest_timeout tests/cuda)

case ${1:-} in
test) TOWLINE_TEST_GPU=1 exec "${pytest[@]}" -m 'not stand_in' "${@:2}" ;;
stand-in) exec "${pytest[@]}" "${@:2}" ;;
bench) exec "$python" -m towline bench --device cuda "${@:2}" ;;
compare) exec "$python" bench/compare.py P23 "${@:2}" ;;
*) sed -n '2,7s/^# \?//p' "$(basename "$0")" >&2 && exit 2 ;;
esac
