# What tests/vm, tests/kubelet and tests/cluster share: a root file system made of packages, and a
# QEMU guest that boots the kernel of Debian's linux-image-cloud-amd64 with it as the initramfs.
# Set $work, then source this at the repository's root.

debian=$PWD/target/debian
root=$work/root
PATH=$PATH:/usr/sbin:/sbin:$PWD/target/tools/bin

need() {
    for program; do
        command -v "$program" >/dev/null ||
            { echo "$0: $program is missing; see the top of this script" >&2 && exit 1; }
    done
}

# Unpacks each Debian package into $debian/NAME, once. Nothing is installed.
unpack() {
    for package; do
        [ ! -d "$debian/$package" ] || continue
        download=$debian/download
        rm -rf "$download"
        mkdir -p "$download"
        (cd "$download" && apt-get download "$package")
        dpkg-deb -x "$download"/*.deb "$download/files"
        mv "$download/files" "$debian/$package"
        rm -r "$download"
    done
}

# Starts $root afresh, with busybox and the kernel's modules.
new_root() {
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
    unpack "$kernel" busybox-static
    rm -rf "$root"
    mkdir -p "$root/bin" "$root/etc" "$root/lib"
    cp "$debian/busybox-static/bin/busybox" "$root/bin"
    cp -al "$debian/$kernel/lib/modules" "$root/lib"
}

# Copies a program to the same path in the guest, or to the one given, with its libraries.
copy() {
    install -D "$1" "$root${2:-$1}"
    for library in $(ldd "$1" 2>/dev/null | grep -o '/[^ ]*'); do
        [ -e "$root$library" ] || install -D "$library" "$root$library"
    done
}

# Runs $root/init under software emulation, until the guest powers off. Arguments go to QEMU.
# With fixed addresses, QEMU translates a program once and not at each start.
boot() {
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initrd"
    qemu-system-x86_64 -accel tcg -display none -serial stdio -no-reboot \
        -kernel "$debian/$kernel"/boot/vmlinuz-* -initrd "$work/initrd" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0 ${kernel_options:-}" \
        "$@" </dev/null
}
