# Runs one command on a builder, with the shell and utilities of the machine that sent it.
# The command's status is only written down, so a build that fails is always the builder's fault.
set -eu
export PATH=/usr/bin:/bin LC_ALL=C
umask 022
cd /dunnage

# Defines `start`, which becomes the command, and `with_visible`, `with_sent` and `with_returned`,
# which run their arguments with those paths of the job.
. job/job.sh

# What can go back, with all that shows a change. A folder is the same for as long as it is there.
list() {
    find -H "$@" -mindepth 1 -type d -printf '- %p\0' -o -printf '%i/%s/%T@/%C@ %p\0'
    find -H "$SCRATCH" -maxdepth 1 -type f -printf '%i/%s/%T@/%C@ %p\0'
}

# Likewise what the sandbox would not let a step change. Go's modules are among the work folders, and
# go takes locks there if it can.
list_outside() {
    find / -xdev -path /dunnage -prune -o -samefile "$WORK_FOLDERS" -prune -o \
        -type d -printf '- %p\0' -o -printf '%i/%s/%T@/%C@ %p\0' | sort -z
}

# The paths of the entries that only the first of two lists has.
only_in() {
    comm -z -23 "$1" "$2" | cut -z -d ' ' -f 2-
}

make_unless_there() {
    for file; do [ -e "$file" ] || : > "$file"; done
}

with_visible make_unless_there
echo root:x:0:0:root:/root:/bin/sh > /etc/passwd
echo root:x:0: > /etc/group
mkdir links result
tar -xzf job/files.tgz -C links
cp -RL --preserve=mode,timestamps links/. /
tar -xzpf job/others.tgz -C /
with_returned list > before
list_outside > outside-before

# A tool that goes by times never catches up with inputs that lie in the future.
behind=$(($(stat -c %Y "$INPUTS") + 1 - $(date +%s)))
if [ $behind -gt 10 ]; then
    echo "unfit: its clock is at least $behind s behind this machine's"
    exit 1
fi
[ $behind -le 0 ] || sleep $behind

# BuildKit cuts a long log short, so what is shown here only tells of progress.
: > result/log
tail -n +1 -f result/log &
status=0
(start) < /dev/null >> result/log 2>&1 || status=$?
kill $! || true
# What the command left running ends with it. Without a PID namespace, this would kill BuildKit too.
if [ $$ = 1 ]; then
    kill -s KILL -- -1 2> /dev/null || true
    sleep 0.1
fi

list_outside > outside-after
if ! cmp -s outside-before outside-after; then
    sort -z outside-before outside-after | uniq -zu | cut -z -d ' ' -f 2- | sort -zu | head -zn 10 |
        xargs -0 printf 'error: permission denied: the step wrote `%s`, outside its own folders\n' >> result/log
    status=1
fi
echo $status > result/status

with_returned mkdir -p "$SCRATCH"
with_returned list > after
sort -z -o before before
sort -z -o after after
only_in before after > result/gone
only_in after before | sed -z 's,^/,,' > changed
tar -cf result/changed.tar -C / --no-recursion --null -T changed

# The builder keeps this file system until it needs the space.
with_sent rm -rf links
