# shellcheck shell=sh
# Written by materialize_release.py. Use it with: source env.sh
# EXPORTS
# This `harbor` teaches the installed one `-e apptainer`.
case "${PATH-}:" in
    "$R2E_RELEASE_RUNTIME/bin:"*) ;;
    *) export PATH="$R2E_RELEASE_RUNTIME/bin${PATH:+:$PATH}" ;;
esac
