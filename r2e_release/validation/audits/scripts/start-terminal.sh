#!/bin/sh
# Starts the tmux session $1 with the options that Harbor's terminal agents use.
export TERM=xterm-256color SHELL=/bin/bash
exec tmux new-session -e AUDIT=1 -x 160 -y 40 -d -s "$1" 'bash --login' \; pipe-pane -t "$1" 'cat > /dev/null'
