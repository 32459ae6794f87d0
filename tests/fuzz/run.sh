#!/bin/sh
# Runs each fuzz target in a folder for some seconds.
#
#     run.sh FOLDER SECONDS
#
# A target's corpus, its log and any input that fails are kept beside it. To repeat a failure, give
# the target that input as its argument.
set -eu
if [ $# = 2 ]; then
    find "$1" -maxdepth 1 -type f -name 'fuzz_*' -executable | sort |
        xargs -n 1 -P "$(nproc)" "$0" "$1" "$2"
    exit
fi

seconds=$2 target=$3
mkdir -p "$target.corpus"
if ! "$target" -seed=1 -max_total_time="$seconds" -max_len=256 -len_control=0 -timeout=20 \
    -artifact_prefix="$target." "$target.corpus" >"$target.log" 2>&1; then
    grep -v '^#[0-9]' "$target.log"
    exit 1
fi
echo "${target##*/}: $(tail -n 1 "$target.log")"
