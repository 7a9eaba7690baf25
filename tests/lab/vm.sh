#!/bin/bash
# Runs a command as root in an emulated machine with systemd as process 1. It has only cgroup v2,
# unless VM_CGROUPS is v1. The machine has no network. It sees this one's files, and what
# it writes stays in its memory.
#   vm.sh UNPACKED COMMAND...      UNPACKED holds Debian's QEMU, kernel and busybox-static
set -euo pipefail
unpacked=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
kernel=$(echo "$unpacked"/boot/vmlinuz-*)
initrd=$work/initrd
mkdir -p "$initrd"/{bin,host,memory,root}
busybox=$(find "$unpacked" -type f -name busybox -path '*bin/*')
cp "$busybox" "$initrd/bin/"

# In the order in which they load. Some are built into some kernels.
modules=(virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p overlay)
for module in "${modules[@]}"; do
    find "$unpacked" -name "$module.ko*" -exec cp {} "$initrd/" \;
done

cat >"$initrd/command" <<END
#!/bin/bash
cd $(printf %q "$PWD") && $(printf '%q ' "$@")
echo "the command exited with \$?"
echo o >/proc/sysrq-trigger
END
cat >"$initrd/lab.service" <<END
[Unit]
DefaultDependencies=no
Requires=dbus.socket dbus.service
After=dbus.service
[Service]
ExecStart=/bin/bash /command
Delegate=yes
StandardOutput=file:/dev/ttyS1
END
cat >"$initrd/init" <<END
#!/bin/busybox sh
/bin/busybox --install /bin
for module in ${modules[*]}; do insmod /\$module.ko*; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /memory && mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /root
cp /command /root/
cd /root/etc
cp /lab.service systemd/system/
# Or they would wait for a whole boot.
for unit in dbus.socket dbus.service; do
    mkdir -p systemd/system/\$unit.d
    printf '[Unit]\nDefaultDependencies=no\n' >systemd/system/\$unit.d/lab.conf
done
printf '%032d\n' 1 >machine-id
rm -f /root/.dockerenv
exec switch_root /root /lib/systemd/systemd --unit=lab.service
END
chmod +x "$initrd/init"
(cd "$initrd" && find . | "$busybox" cpio -o -H newc >"$work/initrd.cpio" 2>/dev/null)

cgroups=
[ "${VM_CGROUPS-}" != v1 ] || cgroups=systemd.unified_cgroup_hierarchy=0
libraries=$unpacked/usr/lib/x86_64-linux-gnu
LD_LIBRARY_PATH=$libraries:$unpacked/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$libraries/qemu \
    timeout -s KILL "${VM_SECONDS:-2400}" "$unpacked/usr/bin/qemu-system-x86_64" \
    -L "$unpacked/usr/share/qemu" -L "$unpacked/usr/share/seabios" -accel tcg -cpu max -smp 2 -m 3000 \
    -nodefaults -display none -nic none -no-reboot -kernel "$kernel" -initrd "$work/initrd.cpio" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off $cgroups" -serial "file:$work/console" -serial "file:$work/output" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null || true
tr -d '\r' <"$work/output"
grep -q '^the command exited' "$work/output" || tail "$work/console" >&2
grep -q '^the command exited with 0' "$work/output"
