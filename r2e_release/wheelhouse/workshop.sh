#!/bin/sh
# Runs inside an image. Results go to standard output, one to a line, and all else to standard error.
#   python [X.Y]                      print the version of the image's Python, if it has one with pip
#   build X.Y SDIST                   build a wheel and print its path
#   compile X.Y REQUIREMENT...        print every pinned version, as pip-tools resolves them
#   download X.Y PIP_ARGUMENT...      print the names of the files that pip chooses
set -eu
command=$1
wanted=${2-}

python=
for candidate in python python3 "python$wanted"; do
    version=$("$candidate" -c 'import sys, pip; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || continue
    if [ "$version" = "${wanted:-$version}" ]; then
        python=$candidate
        break
    fi
done
[ -n "$python" ]
if [ "$command" = python ]; then
    echo "$version"
    exit
fi

shift 2
cd "$(mktemp -d)"
mkdir out
case $command in
build)
    # The second way is for an image that lacks setuptools or wheel.
    "$python" -m pip wheel --no-deps -w out "$1" >&2 ||
        "$python" -m pip wheel --no-deps --use-pep517 -w out "$1" >&2
    ls "$PWD"/out/*.whl
    ;;
compile)
    printf '%s\n' "$@" >requirements.in
    "$python" -m pip install --only-binary :all: --target tools pip-tools >&2
    PYTHONPATH=$PWD/tools "$python" -m piptools compile --allow-unsafe --no-header --no-annotate \
        --no-emit-index-url --no-emit-find-links -o pins.txt requirements.in >&2
    grep '^[A-Za-z0-9]' pins.txt || true
    ;;
download)
    "$python" -m pip download -d out "$@" >&2
    ls out
    ;;
esac
