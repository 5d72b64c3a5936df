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

# BuildKit cuts a long log short, so what is shown here only tells of progress.
: > result/log
tail -n +1 -f result/log &
status=0
(start) < /dev/null >> result/log 2>&1 || status=$?
kill $!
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
