// Every GPU kernel, in the C++ that CUDA, HIP and Metal share. docs/kernels.md explains the
// design. engine/src/gpu/launch.rs holds the host's copy of the names and block sizes.

#include "dialect/dialect.h"

#include "attention.h"
#include "matrix.h"
#include "shortlist.h"
#include "stream.h"
#include "vector.h"

// A block that may take all of a core's registers gets a core to itself. Were two to share one,
// the launch would last until that core had done twice the work of the others.
#define VECTOR_KERNEL(name, Packing, routed)                              \
    KERNEL(name, VECTOR_WARPS, 1) {                                       \
        SHARED_VARIABLE VectorScratch scratch;                            \
        if (args.gains) {                                                 \
            multiply_vector<Packing, true, routed>(args, HERE, scratch);  \
        } else {                                                          \
            multiply_vector<Packing, false, routed>(args, HERE, scratch); \
        }                                                                 \
    }

#define MATRIX_KERNEL(suffix, Packing, tokens, resident)                           \
    KERNEL(matrix_##tokens##_##suffix, (Form<Packing, tokens>::WARPS), resident) { \
        SHARED_VARIABLE MatrixScratch<Form<Packing, tokens>> scratch;              \
        multiply_matrix<Packing, tokens>(args, HERE, scratch);                     \
    }

#define PACKING_KERNELS(suffix, Packing)           \
    KERNEL(embed_##suffix, STREAM_WARPS, 1) {      \
        embed<Packing>(args, HERE);                \
    }                                              \
    VECTOR_KERNEL(vector_##suffix, Packing, false) \
    VECTOR_KERNEL(experts_##suffix, Packing, true) \
    MATRIX_KERNEL(suffix, Packing, 8, 1)           \
    MATRIX_KERNEL(suffix, Packing, 16, 1)          \
    MATRIX_KERNEL(suffix, Packing, 32, 1)          \
    MATRIX_KERNEL(suffix, Packing, 64, 2)

PACKING_KERNELS(q4, Q4)
PACKING_KERNELS(q4_offset, Q4Offset)
PACKING_KERNELS(q4_k, Q4K)
PACKING_KERNELS(q5_offset, Q5Offset)
PACKING_KERNELS(q6, Q6)
PACKING_KERNELS(q8, Q8)
PACKING_KERNELS(f16, F16)

#define ATTENTION_KERNELS(size)                         \
    KERNEL(finish_heads_##size, HEADS_WARPS, 1) {       \
        finish_key_head<size>(args, HERE);              \
    }                                                   \
    KERNEL(attend_batch_##size, BATCH_WARPS, 2) {       \
        attend_batch<size>(args, HERE);                 \
    }                                                   \
    KERNEL(attend_one_##size, SINGLE_WARPS, 1) {        \
        SHARED_VARIABLE AttentionScratch<size> scratch; \
        attend_one<size>(args, HERE, scratch);          \
    }

ATTENTION_KERNELS(64)
ATTENTION_KERNELS(128)
ATTENTION_KERNELS(256)

KERNEL(merge_splits, MERGE_WARPS, 1) {
    merge_head(args, HERE);
}

// A prompt has many tokens and few parts, so its blocks should be light enough to share a core.
KERNEL(normalize_stream, STREAM_WARPS, 2) {
    SHARED_VARIABLE NormScratch scratch;
    add_and_normalize<2>(args, HERE, scratch);
}

KERNEL(normalize_parts, STREAM_WARPS, 1) {
    SHARED_VARIABLE NormScratch scratch;
    add_and_normalize<MAX_PARTS>(args, HERE, scratch);
}

KERNEL(route_tokens, ROUTING_WARPS, 1) {
    SHARED_VARIABLE Routing routing;
    route_token(args, HERE, routing);
}

KERNEL(group_choices, ROUTING_WARPS, 1) {
    SHARED_VARIABLE u32 counts[ROUTING_WARPS];
    list_members(args, HERE, counts);
}

KERNEL(keep_outputs, STREAM_WARPS, 1) {
    keep_output(args, HERE);
}

KERNEL(find_peaks, SHORTLIST_WARPS, 1) {
    find_band_peaks(args, HERE);
}

KERNEL(pick_shortlists, SHORTLIST_WARPS, 1) {
    SHARED_VARIABLE ShortlistScratch scratch;
    write_shortlist(args, HERE, scratch);
}

KERNEL(copy_rows, STREAM_WARPS, 1) {
    copy_row(args, HERE);
}
