#!/usr/bin/env bash
# Runs tests over verbs without a card: in Debian's kernel under QEMU, on two Soft-RoCE devices.
# The guest has no network device. It sees the host's files read-only, but for build/rdma/guest.
#
#   tests/rdma/run.sh [PYTEST ARGUMENTS]
#
# It takes PYTHON (.venv/bin/python), CORES (1), LIMIT (3600 seconds), CI, and the variables that
# start with TOWLINE_ or UCX_. docs/hardware.md has the rest.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=$PWD/build/rdma
guest=$work/guest
python=${PYTHON:-$PWD/.venv/bin/python}
PATH=$PATH:/usr/sbin:/sbin

for program in qemu-system-x86_64 busybox depmod rdma; do
    if ! command -v "$program" >/dev/null; then
        echo "$program is missing. On Debian: apt-get install qemu-system-x86 busybox-static" \
            "kmod iproute2 ibverbs-providers" >&2
        exit 2
    fi
done

# Unpacks the kernel without installing it, and makes an initramfs with the modules that it needs.
prepare_kernel() (
    scratch=$work/scratch
    rm -rf "$scratch"
    mkdir -p "$scratch/root"/{bin,host,modules}
    cd "$scratch"
    apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2; exit}')"
    dpkg-deb --extract ./*.deb kernel
    [[ -d kernel/lib ]] || ln -s usr/lib kernel/lib
    version=$(ls kernel/lib/modules)
    depmod --basedir kernel "$version"
    modprobe --dirname kernel --set-version "$version" --show-depends --all \
        virtio_pci 9pnet_virtio 9p crc32_generic dummy rdma_rxe |
        awk '!seen[$2]++ && $1 == "insmod" {print $2}' | nl -n rz -w 2 |
        while read -r number module; do
            cp "$module" "root/modules/$number-${module##*/}"
        done
    cp "$(command -v busybox)" root/bin/
    cp "$1" root/init
    (cd root && find . | busybox cpio -o -H newc 2>/dev/null) >initramfs
    mv "kernel/boot/vmlinuz-$version" "$work/vmlinuz"
    mv initramfs "$work/initramfs"
    rm -rf "$scratch"
)

mkdir -p "$guest"
[[ $work/initramfs -nt tests/rdma/init.sh ]] || prepare_kernel "$PWD/tests/rdma/init.sh"

# Compiling is slow in the guest, so the host does it. That also checks the arguments.
export PYTHONPYCACHEPREFIX=$guest/bytecode PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset PYTHONDONTWRITEBYTECODE
pytest=("$python" -m pytest -p pytest_timeout -p no:cacheprovider --rdma --color=no "$@")
if ! "${pytest[@]}" --collect-only >"$guest/collected" 2>&1; then
    cat "$guest/collected" >&2
    exit 2
fi
TOWLINE_TEST_STAND_IN=$("$python" tests/cuda/conftest.py "$guest")
export TOWLINE_TEST_STAND_IN

{
    declare -p PATH PYTHONPYCACHEPREFIX PYTEST_DISABLE_PLUGIN_AUTOLOAD "${!TOWLINE_@}" "${!UCX_@}" \
        ${CI+CI}
    printf 'cd %q && exec' "$PWD"
    printf ' %q' "${pytest[@]}"
} >"$guest/command"
printf %s "$guest" >"$guest/place"
rm -f "$guest/status"

kernel_options=(
    console=ttyS0 loglevel=3 panic=-1
    # None of these protections and self-tests matters here, and each costs time.
    mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off audit=0
    apparmor=0 cgroup_disable=memory cryptomgr.notests nowatchdog
    # QEMU reuses translated code only at the same address.
    norandmaps
    # Any other clock costs a system call and an emulated device for each reading.
    tsc=reliable clocksource=tsc
    # QEMU emulates `rep movs` and `rep stos` more slowly than the kernel's plain loops.
    clearcpuid=rep_good
)

# A processor without AVX is quicker to emulate. QEMU ends with this script, however that ends.
setpriv --pdeathsig TERM timeout --foreground "${LIMIT:-3600}" qemu-system-x86_64 \
    -accel tcg -cpu Nehalem -smp "${CORES:-1}" -m 3G -nodefaults -nic none -no-reboot \
    -display none -serial stdio -kernel "$work/vmlinuz" -initrd "$work/initramfs" \
    -append "${kernel_options[*]}" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=${guest//,/,,},mount_tag=guest,security_model=none" </dev/null || true

if [[ ! -s $guest/status ]]; then
    echo "The guest crashed, or did not finish within LIMIT (${LIMIT:-3600} s)." >&2
    exit 1
fi
exit "$(<"$guest/status")"
