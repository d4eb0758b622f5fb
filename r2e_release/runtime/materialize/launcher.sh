#!/bin/sh
# r2e-release launcher
# Runs the next `harbor` on PATH, with `-e apptainer` turned into this release's environment.

code_root=@CODE_ROOT@
series=@SERIES@
import_path=r2e_release.runtime.harbor:ApptainerEnvironment

# Another runtime folder's launcher may be on PATH too.
is_launcher() {
    { read -r _ && read -r second; } 2>/dev/null <"$1" && [ "$second" = '# r2e-release launcher' ]
}

find_harbor() {
    rest=$PATH:
    while [ -n "$rest" ]; do
        folder=${rest%%:*}
        rest=${rest#*:}
        real=${folder:-.}/harbor
        [ -f "$real" ] && [ -x "$real" ] && ! is_launcher "$real" && return
    done
    return 1
}

names_bridge() {
    [ -z "${APPTAINER_BRIDGE_URL-}" ] || return 0
    for argument; do
        case $argument in
        bridge_url=* | --ek=bridge_url=* | --environment-kwarg=bridge_url=*) return 0 ;;
        esac
    done
    return 1
}

# Short options may be joined: `-ye` ends in `-e`, while in `-aoracle` the e is part of a value.
ends_in_e() {
    case $1 in -*e) switches=${1#-} ;; *) return 1 ;; esac
    case ${switches%e} in *[!qy]*) return 1 ;; esac
}

is_apptainer() {
    case $1 in apptainer | Apptainer | APPTAINER) ;; *) return 1 ;; esac
}

if ! find_harbor; then
    echo "harbor: Harbor $series is not on PATH. Activate its environment, or: pip install 'harbor==$series.*'" >&2
    exit 3
fi

# Each argument is taken from the front and put at the back, changed or not.
rewriting=yes
! names_bridge "$@" || rewriting=
left=$#
while [ "$left" -gt 0 ]; do
    option=$1 value='' count=1
    case $1 in
    --) rewriting= ;;
    --env=* | --environment-type=*) option=--env value=${1#*=} ;;
    --env | --environment-type) option=--env value=${2-} count=2 ;;
    -*e) ends_in_e "$1" && value=${2-} count=2 ;;
    -*apptainer) option=${1%apptainer} && ends_in_e "$option" && value=apptainer ;;
    esac
    if [ -n "$rewriting" ] && [ "$count" -le "$left" ] && is_apptainer "$value"; then
        set -- "$@" "$option" "$import_path"
    else
        set -- "$@" "$1"
        count=1
    fi
    shift "$count"
    left=$((left - count))
done

# Also without `-e apptainer`: a resumed job and a configuration file name the import path themselves.
PYTHONPATH=$code_root${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH
exec "$real" "$@"
