# shellcheck shell=sh
# watch.sh PROGRAM NAME OPTION...
# Starts an instance, and stops it when standard input ends, as it does when the caller is killed.
program=$1 name=$2
shift 2
trap '' PIPE
"$program" instance start "$@" "$name" </dev/null >/dev/null || exit
echo ready
exec >/dev/null 2>&1
read -r _
exec "$program" instance stop --force "$name"
