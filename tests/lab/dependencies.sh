# shellcheck shell=sh
# Installs what the tests and the linters need. Sourced in the root of the checkout.

has_program() { command -v "$1" >/dev/null; }

# Installs those of the given Debian packages that are missing, and starts no service.
install_packages() {
    missing=$(for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || echo "$package"
    done)
    [ -n "$missing" ] || return 0
    apt-get update -qq
    # Only apt sees these stubs, which keep services from being started or enabled.
    stubs=$(mktemp -d)
    printf '#!/bin/sh\nexit 0\n' >"$stubs/true" && chmod 755 "$stubs/true"
    # shellcheck disable=SC2016,SC2086
    DEBIAN_FRONTEND=noninteractive unshare --mount sh -ec '
        for tool in invoke-rc.d update-rc.d deb-systemd-invoke deb-systemd-helper; do
            if path=$(command -v $tool); then mount --bind "$0/true" "$path"; fi
        done
        apt-get install -y -qq --no-install-recommends --no-remove "$@"' "$stubs" $missing
    rm -r "$stubs"
}

install_nextest() {
    PATH=$PATH:$PWD/target/tools/bin
    cargo nextest --version >/dev/null 2>&1 || cargo install --locked --debug --root target/tools cargo-nextest
}

# The Slurm tests run on the installed Slurm, and on that of a later Debian suite.
install_schedulers() {
    install_packages gridengine-master gridengine-exec gridengine-client slurmctld slurmd slurm-client munge \
        iproute2 procps bsdutils time tcsh python3 python3-venv
    export SLURM_SUITE="${SLURM_SUITE:-trixie}"
    [ -d "target/slurm/$SLURM_SUITE" ] ||
        tests/lab/unpack.sh "$SLURM_SUITE" "target/slurm/$SLURM_SUITE" slurmctld slurmd slurm-client munge -- slurm-wlm-nvml-plugin
}

install_default_dependencies() {
    install_schedulers
    install_packages slurmdbd mariadb-server-core prometheus mandoc
    # NVIDIA's assembler, in the last version for Kepler and in the newest.
    [ ! -d target/ptxas ] || return 0
    python3 -m venv target/pip
    target/pip/bin/pip install --quiet --disable-pip-version-check --no-deps --target target/ptxas \
        nvidia-cuda-nvcc-cu11 'nvidia-cuda-nvcc==13.*'
}

install_system_dependencies() {
    install_schedulers
    install_packages binutils rpm systemd dbus
    [ -d target/vm ] || [ "$(uname -m)" != x86_64 ] ||
        tests/lab/unpack.sh "$(sed -n s/^VERSION_CODENAME=//p /etc/os-release)" target/vm \
            qemu-system-x86 linux-image-amd64 busybox-static
    scripts/package
    build_release 9e7aa14 0.2.0
}

# build_release COMMIT VERSION: the programs and the .deb from which the upgrade tests start.
build_release() {
    if grep -qsx "$1" target/released/commit; then return; fi
    rm -rf target/released && mkdir -p target/released/source
    git archive "$1" | tar -x -C target/released/source
    cargo install --quiet --locked --debug --path target/released/source --root target/released --target-dir target/released/build
    # Its own packaging script would take another release build.
    stage=target/released/stage
    install -D -t $stage/usr/bin target/released/bin/*
    mkdir -p $stage/DEBIAN $stage/usr/share/gpu-hooks
    cp -R target/released/source/scripts/*/ $stage/usr/share/gpu-hooks/
    sed "s/@VERSION@/$2/; s/@ARCH@/$(dpkg --print-architecture)/" target/released/source/packaging/control >$stage/DEBIAN/control
    dpkg-deb --root-owner-group -Znone --build $stage target/released/gpu-hooks.deb >/dev/null
    echo "$1" >target/released/commit
}
