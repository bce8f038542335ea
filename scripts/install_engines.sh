#!/bin/sh
# Installs the Debian packages that `make test-engines` needs. That takes root rights, unless they are all there.
set -eu
missing=
for package in openmpi-bin openssh-client openssh-server postgresql chromium; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
if [ -n "$missing" ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
fi
[ -d /run/sshd ] || mkdir -p /run/sshd
