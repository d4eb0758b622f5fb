#!/bin/sh
# Runs the command given on the paths of standard input, which end in NUL.
exec xargs -0 "$@" --
