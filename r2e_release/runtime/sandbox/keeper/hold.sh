# shellcheck shell=sh
# Apptainer's built-in interpreter runs this as the container starts, so the image needs no shell.
# It keeps the container open until the supervisor lets go of the other end.
echo ready
read -r _
exit 0
