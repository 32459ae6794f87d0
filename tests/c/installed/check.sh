#!/bin/sh
# Installs a build into an empty prefix, and uses it from outside.
#
#     check.sh CMAKE BUILD LIBDIR exports|headers|pkg-config|cmake
set -eu
cmake=$1 build=$2 here=$(dirname "$0") skipped=77
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
lib=$prefix/$3
"$cmake" --install "$build" --prefix "$prefix" --component library >/dev/null
export TOWLINE_INTERFACES=lo XDG_CONFIG_HOME="$prefix/config"

# In CI, a test that would be skipped fails.
need() {
    command -v "$1" >/dev/null && return
    echo "$1 is not installed"
    [ -n "${CI:-}" ] && exit 1 || exit $skipped
}

compile_each_header() {
    for header in "$prefix"/include/towline/*.h; do
        echo "#include <towline/${header##*/}>" |
            "$@" -Wall -Wextra -pedantic -Werror -fsyntax-only -I"$prefix/include" -
    done
}

run_programs() {
    LD_LIBRARY_PATH=$lib "$1/messaging" >"$prefix/output"
    LD_LIBRARY_PATH=$lib "$1/greeting" >>"$prefix/output"
    grep -F '1000000 = 500000500000' "$prefix/output"
    grep -Fx 'hello from C++' "$prefix/output"
}

case $4 in
exports) # Exactly the functions that the headers declare, which are those of the list.
    nm -D --defined-only "$lib/libtowline.so" | awk '{print $3}' | sort >"$prefix/exported"
    sed -n 's/^TOW_API [^(]*\(tow_[a-z_0-9]*\)(.*/\1/p' "$prefix"/include/towline/*.h | sort |
        diff - "$prefix/exported"
    sort "$here/../../public/c.txt" | diff - "$prefix/exported" ||
        { echo "If that is meant, run tests/public/update.py" && exit 1; }
    readelf --dynamic "$lib/libtowline.so" | grep -F 'soname: [libtowline.so.0]'
    ;;
headers)
    compile_each_header "$CC" -x c -std=c11
    need c++
    compile_each_header c++ -x c++ -std=c++11
    ;;
pkg-config)
    need pkg-config
    need c++
    flags=$(PKG_CONFIG_LIBDIR=$lib/pkgconfig pkg-config --cflags --libs towline)
    "$CC" "$here/../../../examples/messaging.c" $flags -o "$prefix/messaging"
    c++ -Wall -Wextra -Werror "$here/greeting.cpp" $flags -o "$prefix/greeting"
    run_programs "$prefix"
    ;;
cmake)
    need c++
    "$cmake" -S "$here" -B "$prefix/consumer" -DCMAKE_PREFIX_PATH="$prefix"
    "$cmake" --build "$prefix/consumer"
    run_programs "$prefix/consumer"
    ;;
*) exit 2 ;;
esac
