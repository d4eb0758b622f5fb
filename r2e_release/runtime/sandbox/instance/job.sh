# shellcheck shell=sh
# Runs in the sandbox, after a `set --` line that names one of these functions and its arguments.

# run FOLDER NAME=VALUE... PROGRAM ARGUMENT...
run() {
    cd -- "$1" || exit 126
    shift
    exec env -i -- "$@"
}

# extract PATH [NAME]: as transfer.extract_inside
extract() {
    if [ -z "${2-}" ]; then
        mkdir -p -- "$1" && tar -xpof - -C "$1" && cat >/dev/null
        return
    fi
    case $1 in */) mkdir -p -- "$1" ;; esac
    [ ! -d "$1" ] || set -- "$1/$2" "$2"
    staging=${1%/*}/.upload-$$
    extract "$staging" && rm -rf -- "$1" && mv -- "$staging/$2" "$1" && rmdir -- "$staging"
}

# archive PATH [only-files]: status 66 if there is nothing to send
archive() {
    if [ -d "$1" ] && [ -z "${2-}" ]; then
        cd -- "$1" || exit 66
        tar -cf - . || [ $? = 1 ] # GNU tar's status for a file that changed meanwhile
    else
        [ -f "$1" ] && [ -r "$1" ] || exit 66
        cd -- "${1%/*}/" && exec tar -chf - "./${1##*/}"
    fi
}

# hand_out EXPRESSION: send the descriptors that Python makes through the socket on standard input
hand_out() {
    command -v python3 >/dev/null || {
        echo "on this site, that takes python3 in the image" >&2
        exit 1
    }
    exec python3 -I -c "import array, os, socket
def listen(port):
    server = socket.socket()
    server.bind(('127.0.0.1', port))
    server.listen(512)
    return [server.detach()]
files = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array('i', $1))]
socket.fromfd(0, socket.AF_UNIX, socket.SOCK_STREAM).sendmsg([b'.'], files)"
}

umask 022
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
"$@"
