# Usage: sh correct.sh COPY_OF_LIBHSA_RUNTIME64
#
# ROCr 6.3.3 makes a queue's save area too small for gfx1151's registers, and Linux 6.18.4 refuses
# the queue. This adds gfx1151 to the GPUs that get the larger area. It is not needed from ROCm 7.2.
#
# The code is in hsaKmtCreateQueueExt. The compiler inlined hsakmt_get_vgpr_size_per_cu there, so
# correcting that function would not help.
#
# Before the code, eax has the number of compute units, and edi the GPU's version (0xb0501).
# After it, edx has the number of waves, ecx the control stack's bytes, and eax the larger area's
# bytes for one compute unit. The zero flag is set if the GPU gets that area.
set -eu

library=$1
offset=$((0x1348bc))

original='
8d 0c 40              # lea  ecx, [rax + rax * 2]
89 c2                 # mov  edx, eax
44 8d 8f 00 00 f5 ff  # lea  r9d, [rdi - 0xb0000]
b8 00 50 07 00        # mov  eax, 0x75000
c1 e1 07              # shl  ecx, 7
c1 e2 05              # shl  edx, 5
83 c1 08              # add  ecx, 8
41 81 e1 fe ff fe ff  # and  r9d, ~0x10001         zero for gfx1100, 1101, 1200 and 1201
'
corrected='
6b d0 20              # imul edx, eax, 32
6b ca 0c              # imul ecx, edx, 12
83 c1 08              # add  ecx, 8
8d 87 00 00 f5 ff     # lea  eax, [rdi - 0xb0000]
3d 01 05 00 00        # cmp  eax, 0x501            zero for gfx1151
74 05                 # je   over the next line
25 fe ff fe ff        # and  eax, ~0x10001         zero for gfx1100, 1101, 1200 and 1201
b8 00 50 07 00        # mov  eax, 0x75000
90                    # nop
'

# Prints the bytes of a listing on one line.
bytes_of() {
    echo "$1" | sed 's/#.*//' | xargs
}

# Fails unless the library has a listing's bytes at the offset.
expect() {
    wanted=$(bytes_of "$1")
    count=$(echo "$wanted" | wc -w)
    found=$(od -An -v -tx1 -j "$offset" -N "$count" "$library" | xargs)
    if [ "$found" != "$wanted" ]; then
        echo "$library has other code than expected at offset $offset: $found" >&2
        echo "This correction fits only rocr-runtime-6.3.3-h8077cac_2." >&2
        exit 1
    fi
}

expect "$original"
chmod u+w "$library"
for byte in $(bytes_of "$corrected"); do
    # POSIX's printf has only octal escapes.
    printf "\\$(printf %o "0x$byte")"
done | dd of="$library" bs=1 seek="$offset" conv=notrunc
expect "$corrected"
