#!/bin/sh
# Prints each of the paths given that is a file which this user can read.
for path; do
    if [ -f "$path" ] && [ -r "$path" ]; then printf '%s\0' "$path"; fi
done
