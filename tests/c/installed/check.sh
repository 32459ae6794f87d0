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
export TOWLINE_INTERFACES=lo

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

run_example() {
    LD_LIBRARY_PATH=$lib "$1" >"$prefix/output"
    grep -F '1000000 = 500000500000' "$prefix/output"
}

case $4 in
exports) # Exactly the functions that the headers declare.
    nm -D --defined-only "$lib/libtowline.so" | awk '{print $3}' | sort >"$prefix/exported"
    sed -n 's/^TOW_API [^(]*\(tow_[a-z_0-9]*\)(.*/\1/p' "$prefix"/include/towline/*.h | sort |
        diff - "$prefix/exported"
    grep -x tow_node_create "$prefix/exported"
    ;;
headers)
    compile_each_header "$CC" -x c -std=c11
    need c++
    compile_each_header c++ -x c++ -std=c++11
    printf '%s\n' '#include <towline/towline.h>' 'tow_node_options node = TOW_NODE_OPTIONS_INIT;' \
        'tow_op_options op = TOW_OP_OPTIONS_INIT;' 'int main() { return !tow_version(); }' |
        c++ -x c++ - -Wall -Wextra -Werror -I"$prefix/include" -L"$lib" -ltowline -o "$prefix/linked"
    ;;
pkg-config)
    need pkg-config
    flags=$(PKG_CONFIG_LIBDIR=$lib/pkgconfig pkg-config --cflags --libs towline)
    "$CC" "$here/../../../examples/messaging.c" $flags -o "$prefix/messaging"
    run_example "$prefix/messaging"
    ;;
cmake)
    "$cmake" -S "$here" -B "$prefix/consumer" -DCMAKE_PREFIX_PATH="$prefix"
    "$cmake" --build "$prefix/consumer"
    run_example "$prefix/consumer/messaging"
    ;;
*) exit 2 ;;
esac
