#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a guest that has a disk: makes that the root, and runs its /init.
set -eu
/bin/busybox --install -s /bin
mkdir -p /dev /disk
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do
    insmod "$module"
done
mount -t ext4 -o noatime,nobarrier,noinit_itable /dev/vda /disk
umount -l /dev
ln -sfn /run /disk/var/run
exec switch_root /disk /init
