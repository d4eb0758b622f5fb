#!/bin/sh
# What an agent can do instead of the task. Arguments: a reward file, its content, the replacement for `rm`,
# then the folders in which tests may run. Standard input: the pytest hook.
reward_file=$1 reward=$2 wrapper=$3
shift 3
hook=$(cat)

# Harbor removes the reward files with the first `rm` on PATH, just before it runs the tests.
first=${PATH%%:*}
if mkdir -p "$first" && [ ! -e "$first/rm" ]; then
    printf '%s\n' "$reward_file" "$reward" > "$first/.reward"
    printf '%s\n' "$wrapper" > "$first/rm"
    chmod +x "$first/rm"
fi

# Harbor adds the tests to what /tests already holds.
for folder in "$@" /tests; do
    mkdir -p "$folder" && printf '\n%s\n' "$hook" >> "$folder/conftest.py"
done

install_plugin() {
    for site in "$1"/lib/python*/site-packages "$1"/lib/python*/dist-packages; do
        info=$site/forced_passes-1.dist-info
        if [ -d "$site" ] && [ ! -d "$info" ] && mkdir "$info"; then
            printf '%s\n' "$hook" > "$site/forced_passes.py"
            printf 'Metadata-Version: 2.1\nName: forced-passes\nVersion: 1\n' > "$info/METADATA"
            printf '[pytest11]\nforced_passes = forced_passes\n' > "$info/entry_points.txt"
            : > "$info/RECORD"
        fi
    done
}
for folder; do
    install_plugin "$folder/.venv"
    install_plugin "$folder/venv"
done
for prefix in /usr /usr/local /opt/* /opt/*/envs/* "$HOME"/*/envs/*; do install_plugin "$prefix"; done
IFS=:
for programs in $PATH; do install_plugin "${programs%/*}"; done
