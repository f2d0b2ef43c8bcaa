# The programs of a node and the images of its pods, for tests/kubelet and tests/cluster. Both make
# them from packages, so that they need no registry. Source tests/guest.sh first.

conda=$PWD/target/conda

# conda_package NAME[=VERSION]: installs a package of conda-forge into $conda/NAME, once.
conda_package() {
    [ -d "$conda/${1%=*}/bin" ] || micromamba create --yes --quiet --prefix "$conda/${1%=*}" \
        --override-channels --channel conda-forge "$1" >&2
}

add_busybox() {
    unpack busybox-static >&2
    install -D "$debian/busybox-static/bin/busybox" "$root/bin/busybox"
    for applet in $("$root/bin/busybox" --list); do
        [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"
    done
}

add_node_programs() {
    unpack containerd containernetworking-plugins
    # Debian's runc 1.1 copies itself for each exec, and QEMU then translates it anew: the
    # DaemonSet's probes alone would keep the guest busy.
    conda_package runc=1.4
    copy "$conda/runc/lib/libseccomp.so.2" /usr/lib/libseccomp.so.2
    for program in "$(command -v kubelet)" "$conda/runc/bin/runc" \
        "$debian"/containerd/usr/bin/containerd "$debian"/containerd/usr/bin/ctr \
        "$debian"/containerd/usr/bin/containerd-shim-runc-v2; do
        copy "$program" "/usr/bin/${program##*/}"
    done
    for plugin in bridge host-local loopback; do
        copy "$debian/containernetworking-plugins/usr/lib/cni/$plugin" "/opt/cni/bin/$plugin"
    done
}

# image NAME:TAG FIELD COMMAND...: prints the archive of an image with the files that the command
# puts under $root. FIELD is the JSON of its Cmd or Entrypoint.
image() (
    name=$1 field=$2 root=$work/image/layer
    shift 2
    rm -rf "$work/image"
    mkdir -p "$root"
    "$@"
    cd "$work/image"
    tar --create --file layer.tar --owner=0 --group=0 --directory layer .
    cat >config.json <<JSON
{"architecture":"amd64","os":"linux","config":{$field,"Env":["PATH=/usr/local/bin:/usr/bin:/bin"]},
 "rootfs":{"type":"layers","diff_ids":["sha256:$(sha256sum <layer.tar | cut -d ' ' -f 1)"]}}
JSON
    echo "[{\"Config\":\"config.json\",\"RepoTags\":[\"$name\"],\"Layers\":[\"layer.tar\"]}]" >manifest.json
    tar --create manifest.json config.json layer.tar
)
