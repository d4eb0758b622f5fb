#!/bin/sh
# Lists the folders given: mode, size, time of the last change, path. No path holds the `//` that ends a line.
# With `--all` first, also every top-level folder that is not the system's or Harbor's.
command -v find > /dev/null && command -v stat > /dev/null || exit 1
if [ "$1" = --all ]; then
    shift
    for folder in /*; do
        case $folder in
            /bin | /boot | /dev | /etc | /lib* | /opt | /proc | /run | /sbin | /sys | /usr | /var) ;;
            /logs | /setup_files | /solution | /tests | /wheelhouse) ;;
            *) set -- "$@" "$folder" ;;
        esac
    done
fi
find -H "$@" -name __pycache__ -prune -o -exec stat -c '%f %s %z //%n//' {} + 2> /dev/null
echo end
