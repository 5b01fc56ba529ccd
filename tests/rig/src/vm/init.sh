#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: sets up the machine, runs one test, and powers off.
set -eu
/bin/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/bin HOME=/root RUST_BACKTRACE=0
trap 'poweroff -f' EXIT
# shellcheck source=/dev/null
. /settings

# The root is a tmpfs already, and a mount on /tmp would hide a checkout there.
mkdir -p /dev /etc /proc /root /run /sys /tmp
chmod 755 /
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
echo '127.0.0.1 localhost' >/etc/hosts
hostname guest
ip link set lo up
for module in /modules/*.ko; do
    # A guest with a disk has loaded them already, and has none here.
    [ ! -e "$module" ] || insmod "$module"
done

case ${cgroups:?} in
V1)
    mount -t tmpfs cgroup /sys/fs/cgroup
    hierarchies='blkio cpu,cpuacct devices freezer net_cls,net_prio perf_event pids'
    case $(uname -r) in
    6.12.*) ;; # Debian builds it without the v1 form of these two.
    *) hierarchies="$hierarchies cpuset memory" ;;
    esac
    for controllers in $hierarchies; do
        mkdir "/sys/fs/cgroup/$controllers"
        mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$controllers"
    done
    ln -s cpu,cpuacct /sys/fs/cgroup/cpu
    ln -s cpu,cpuacct /sys/fs/cgroup/cpuacct
    mkdir /sys/fs/cgroup/systemd
    mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
    ;;
V2)
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    ;;
esac

verdict=failed
if "${test_executable:?}" --exact "${test_name:?}" --include-ignored --nocapture --color never &&
    [ -e /run/body-returned ]; then
    verdict=passed
fi
echo "gpuledger-vm: $verdict"
# Setting the terminal's modes waits until the serial line has sent everything.
stty onlcr
