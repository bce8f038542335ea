#!/bin/sh
# Installs what `make test-engines` needs. The Debian packages take root rights, unless they are all there.
set -eu
missing=
for package in openmpi-bin openssh-client openssh-server postgresql mariadb-server chromium libgl1 \
    slurmctld slurmd slurm-client munge fuse3 s3fs rclone iproute2 libij-java default-jdk-headless; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
if [ -n "$missing" ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi
tools=${TOOLS:-$(dirname "$0")/../.tools}
# Debian has no S3 server, and no MySQL.
from_conda_forge() {
    [ -d "$tools/$1/bin" ] && return
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "$2 comes from conda-forge. Install micromamba, and run this again." >&2 && exit 2; }
    "$conda" create --quiet --yes --prefix "$(realpath -m "$tools/$1")" --override-channels --channel conda-forge "$2"
}
from_conda_forge minio minio-server
from_conda_forge mysql mysql-server=8.0
# Other tools' own libraries. Their versions fit neither TFX's nor each other's.
environment() {
    folder=$tools/$1
    shift
    [ -e "$folder/.ready" ] && return
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet "$@"
    touch "$folder/.ready"
}
environment label_studio label-studio-sdk
environment label_studio_server label-studio
environment kserve kserve
environment labelme 'labelme<7'
environment datumaro datumaro==1.5.2 'numpy<2' 'opencv-python-headless<4.12'  # with NumPy 2 it writes broken masks
[ -d /run/sshd ] || mkdir -p /run/sshd
