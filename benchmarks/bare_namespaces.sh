# shellcheck shell=sh
# bare_namespaces.sh SQUASHFUSE IMAGE OFFSET PYTHON_CODE
# The floor: an overlay on the image and a chroot. Runs the code once for each line read, and prints its status.
set -e
mkdir image upper work root
"$1" -o "offset=$3" "$2" image
mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work,userxattr none root
while read -r _; do
    env -i PATH=/usr/sbin:/usr/bin chroot root python3 -c "$4"
    echo $?
done
