#!/bin/sh
# Runs the image's git on the repository in the folder $1, whoever owns it.
cd "$1" || exit
shift
exec git --git-dir=.git --work-tree=. "$@"
