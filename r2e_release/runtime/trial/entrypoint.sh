# shellcheck shell=sh
# Starts an image's entrypoint, given as the arguments, with the command that Harbor gives it under Docker.
# Then waits up to 3 s for it to get to that command, so that what it starts first is there for the agent.
"$@" sh -c 'sleep infinity' </dev/null >/dev/null 2>&1 &
entrypoint=$!
polls=0
while [ "$polls" -lt 150 ] && kill -0 "$entrypoint" 2>/dev/null; do
    for process in /proc/[0-9]*; do
        words=
        read -r words 2>/dev/null <"$process/cmdline"
        [ "$words" != sleepinfinity ] || exit 0
    done
    polls=$((polls + 1))
    sleep 0.02 2>/dev/null
done
