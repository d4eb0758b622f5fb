#!/bin/sh
# Takes the place of the image's start script. The instance lives on after it.
exit 0
