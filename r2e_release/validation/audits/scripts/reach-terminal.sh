#!/bin/sh
# Types into the tmux session $1, waits for its shell to answer, and ends the session.
# shellcheck disable=SC2016
tmux send-keys -t "$1" -- 'echo answer-$((6 * 7))' Enter || exit
while screen=$(tmux capture-pane -p -t "$1"); do
    case $screen in
        *answer-42*)
            tmux kill-session -t "$1"
            exit 0
            ;;
    esac
    sleep 0.02
done
exit 1
