#!/bin/sh
# Runs `make test` on both TFX stacks. Where the host's glibc is too old for the current one, that
# runs in a Debian 13 root, which needs root rights. STACKS=current or STACKS=fallback runs just one.
set -eu
cd "$(dirname "$0")/.."
root=${DEBIAN_ROOT:-/var/tmp/maskline-debian13}

make_root() {
    command -v debootstrap >/dev/null || { apt-get update -qq && apt-get install -y -qq debootstrap; }
    debootstrap --variant=minbase --include=ca-certificates,curl,g++,git,make,python3-dev,python3-venv \
        trixie "$root"
    touch "$root/.complete"
}

in_root() {
    if [ "$(id -u)" != 0 ]; then
        echo "This host is too old for the current stack, and a Debian 13 root needs root rights." >&2
        echo "Run: sudo make test-stacks" >&2
        exit 2
    fi
    [ -e "$root/.complete" ] || make_root
    # The root reaches package registries just as the host does.
    cp -L /etc/resolv.conf /etc/hosts "$root/etc/"
    cp -L /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
    mkdir -p "$root/maskline"
    # A private mount namespace: the mounts end with the command, however it ends.
    unshare --mount sh -euc '
        root=$1; shift
        mount --rbind /dev "$root/dev"
        mount --rbind /proc "$root/proc"
        mount --rbind /sys "$root/sys"
        mount --bind "$PWD" "$root/maskline"
        exec chroot "$root" env PATH=/usr/local/bin:/usr/bin:/bin TOOLS=/opt/tools "$@"' sh "$root" "$@"
}

for stack in ${STACKS:-fallback current}; do
    echo "== The $stack stack"
    case "$stack: $(scripts/environment.sh --stacks)" in
        "$stack:"*"$stack"*) make test STACK="$stack" VENV=".venv-$stack" ;;
        current:*) in_root make -C /maskline test STACK=current VENV=/opt/venv ;;
        *) echo "This system can't run the $stack stack." >&2 && exit 2 ;;
    esac
done
