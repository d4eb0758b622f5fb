# shellcheck shell=bash
# Sourced by scripts/demo and scripts/test: installs what is missing, then puts it all on PATH.
# Nothing here needs root. Everything lands in one cache folder, which can be deleted at any time.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ "$(id -u)" = 0 ]; then
    # Not under root's home: some tests run as a second user, who must be able to read these programs.
    : "${R2E_RELEASE_DEV_CACHE:=/var/cache/r2e-release-dev}"
else
    : "${R2E_RELEASE_DEV_CACHE:=${XDG_CACHE_HOME:-$HOME/.cache}/r2e-release-dev}"
fi
export R2E_RELEASE_DEV_CACHE
cache=$R2E_RELEASE_DEV_CACHE
umask 022
mkdir -p "$cache"

say() { printf '==> %s\n' "$*" >&2; }

# apt_install PACKAGE...: install the missing ones. Fails where that would take a password.
apt_install() {
    local missing=() package admin=()
    command -v apt-get >/dev/null || return 1
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if [ "$(id -u)" != 0 ]; then
        sudo -n true 2>/dev/null || return 1
        admin=(sudo -n)
    fi
    say "installing from apt: ${missing[*]}"
    "${admin[@]}" apt-get update -qq || true # one dead source must not hide the others
    "${admin[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_install NAME [SPEC...]: conda-forge packages in $cache/NAME. Without a SPEC, Apptainer.
conda_install() {
    local prefix=$cache/$1
    [ ! -e "$prefix/.complete" ] || return 0
    say "installing $1 from conda-forge"
    shift
    PYTHONPATH=$root "$cache/bootstrap/bin/python" -m r2e_release.conda "$prefix" "$@"
    touch "$prefix/.complete"
}

if [ ! -e "$cache/bootstrap/.complete" ]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || {
        echo "Set-up needs python3, 3.10 or newer, on PATH. On a cluster, try: module load python" >&2
        exit 3
    }
    say "installing uv and py-rattler"
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv --clear "$cache/bootstrap"
    "$cache/bootstrap/bin/pip" install -qq uv py-rattler
    touch "$cache/bootstrap/.complete"
fi

conda_install python3.12 python=3.12 # Harbor's floor
if ! command -v git >/dev/null; then
    conda_install git git
    PATH=$cache/git/bin:$PATH
fi
if ! command -v apptainer >/dev/null && ! command -v singularity >/dev/null; then
    conda_install apptainer
    PATH=$PATH:$cache/apptainer/bin
fi

# One environment per checkout, made again when the dependencies change.
venv=$cache/venv-$(printf %s "$root" | sha256sum | cut -c1-12)
if ! cmp -s "$root/pyproject.toml" "$venv/pyproject.toml"; then
    say "installing r2e-release, Harbor and the test tools"
    "$cache/bootstrap/bin/uv" venv -q --allow-existing --python "$cache/python3.12/bin/python" "$venv"
    "$cache/bootstrap/bin/uv" pip install -q --compile-bytecode --python "$venv" -e "${root}[dev,harbor]"
    cp "$root/pyproject.toml" "$venv/pyproject.toml"
fi
if [ -L "$root/.venv" ] || [ ! -e "$root/.venv" ]; then ln -sfn "$venv" "$root/.venv"; fi
export PATH=$venv/bin:$PATH
export HARBOR_TELEMETRY=0 LITELLM_LOCAL_MODEL_COST_MAP=True
unset PYTHONDONTWRITEBYTECODE # tests start the tool hundreds of times
