#!/bin/sh
# Whether a program runs in an image. A missing loader or library shows only then.
"$@"
