// Every GPU kernel, in the C++ that CUDA, HIP and Metal share. docs/kernels.md explains the
// design. engine/src/gpu/launch.rs holds the host's copy of the names and block sizes.

#include "dialect/dialect.h"

#include "attention.h"
#include "matrix.h"
#include "stream.h"
#include "vector.h"

// Two vector blocks must fit on a core, so that one fetches weights while the other works.
#define PACKING_KERNELS(suffix, Packing)                          \
    KERNEL(embed_##suffix, STREAM_WARPS, 1) {                     \
        embed<Packing>(args, HERE);                               \
    }                                                             \
    KERNEL(vector_##suffix, VECTOR_WARPS, 2) {                    \
        SHARED_VARIABLE VectorScratch scratch;                    \
        if (args.epilogue == ADD) {                               \
            multiply_vector<Packing, false>(args, HERE, scratch); \
        } else {                                                  \
            multiply_vector<Packing, true>(args, HERE, scratch);  \
        }                                                         \
    }                                                             \
    KERNEL(matrix_##suffix, MATRIX_WARPS, 2) {                    \
        SHARED_VARIABLE MatrixScratch scratch;                    \
        multiply_matrix<Packing>(args, HERE, scratch);            \
    }

PACKING_KERNELS(q4, Q4)
PACKING_KERNELS(q4_offset, Q4Offset)
PACKING_KERNELS(q5_offset, Q5Offset)
PACKING_KERNELS(q6, Q6)
PACKING_KERNELS(q8, Q8)
PACKING_KERNELS(f16, F16)

#define ATTENTION_KERNELS(size)                         \
    KERNEL(attend_batch_##size, ATTENTION_WARPS, 2) {   \
        attend_batch<size>(args, HERE);                 \
    }                                                   \
    KERNEL(attend_one_##size, ATTENTION_WARPS, 2) {     \
        SHARED_VARIABLE AttentionScratch<size> scratch; \
        attend_one<size>(args, HERE, scratch);          \
    }

ATTENTION_KERNELS(64)
ATTENTION_KERNELS(128)

KERNEL(merge_splits, MERGE_WARPS, 1) {
    merge_head(args, HERE);
}

KERNEL(normalize_stream, STREAM_WARPS, 1) {
    SHARED_VARIABLE float squares[STREAM_WARPS];
    normalize_token(args, HERE, squares);
}
