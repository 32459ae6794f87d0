#!/bin/busybox sh
# The guest's first process. It enters the host's files, makes rxe0 and rxe1, and runs the command
# that run.sh has left for it.
set -e
/bin/busybox --install -s /bin
trap 'reboot -f' EXIT

for module in /modules/*; do
    insmod "$module"
done

options=trans=virtio,version=9p2000.L,msize=512000,cache=loose
mount -t 9p -o "$options,ro" host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm /guest
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
ln -s /proc/self/fd /host/dev/fd
mount -t 9p -o "$options" guest /guest
mount --bind /guest "/host$(cat /guest/place)"

ulimit -l unlimited
ulimit -n 8192
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/run LANG=C.UTF-8
status=0
# The root moves, since a process that has merely changed it cannot make a mount private.
cd /host
mount --move . /
chroot . /bin/bash -ec '
    ip link set lo up
    for n in 0 1; do
        ip link add "rail$n" mtu 4200 type dummy
        ip address add "10.9.$n.1/24" dev "rail$n"
        ip link set "rail$n" up
        rdma link add "rxe$n" type rxe netdev "rail$n"
        # Or the kernel would repeat a count of packets for 10 ms.
        echo 0 >"/sys/class/infiniband/rxe$n/ports/1/hw_counters/lifespan"
    done
    source /dev/fd/3' 3</guest/command || status=$?
echo "$status" >/guest/status
sync
