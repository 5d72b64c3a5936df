// Picks the best logits of several tokens, so that the host need not fetch the rest. The logits
// are the `rows` products of each token.
//
// Thread i of a block stands for the logits i, i + 256, i + 512 and so on, which are cut into 32
// bands. The first kernel finds the peak of each band. Half the threads then have a logit that
// reaches the median of their own peaks, so the best 128 logits all reach it. About 180 do, and
// only the bands that hold them are read again.
#pragma once

#include "common.h"

enum : u32 {
    SHORTLIST = 128,
    SHORTLIST_WARPS = 8,
    SHORTLIST_THREADS = LANES * SHORTLIST_WARPS,
    BANDS = 32,
    // The logits that a thread has in flight.
    LOGITS_AT_ONCE = 16,
    // If more of a thread's logits reach the median, many are equal, and the host takes over.
    THREAD_CANDIDATES = 7,
    // Marks the places of a shortlist that could not be filled.
    NO_TOKEN = ~0u,
};

// Bands take turns, LOGITS_AT_ONCE logits of each thread at a time.
enum : u32 { TURN_LOGITS = LOGITS_AT_ONCE * SHORTLIST_THREADS };

FN void load_logits(CONSTANT Args& args, u32 token, u32 first, THREAD float* logits) {
    DEVICE const float* all = args.products + token * args.product_stride;
    UNROLL for (u32 i = 0; i < LOGITS_AT_ONCE; i++) {
        u32 row = first + i * SHORTLIST_THREADS;
        logits[i] = row < args.rows ? all[row] : VERY_LOW;
    }
}

FN DEVICE float* thread_peaks(CONSTANT Args& args, Place at, u32 band) {
    return args.peaks + (at.block_y * BANDS + band) * SHORTLIST_THREADS + thread_index(at);
}

// A block takes one band of one token. It admits no kernel early, since the few blocks of the next
// would crowd onto the first cores to come free.
FN void find_band_peaks(CONSTANT Args& args, Place at) {
    await_previous_kernel();

    float peak = VERY_LOW;
    u32 first = at.block_x * TURN_LOGITS + thread_index(at);
    for (; first < args.rows; first += BANDS * TURN_LOGITS) {
        float logits[LOGITS_AT_ONCE];
        load_logits(args, at.block_y, first, logits);
        UNROLL for (u32 i = 0; i < LOGITS_AT_ONCE; i++) peak = larger(peak, logits[i]);
    }
    *thread_peaks(args, at, at.block_x) = peak;
}

struct alignas(16) ShortlistScratch {
    float peaks[SHORTLIST_THREADS];
    Candidate found[SHORTLIST_THREADS * THREAD_CANDIDATES];
    Candidate gathered[SHORTLIST_THREADS * THREAD_CANDIDATES];
    u32 counts[SHORTLIST_WARPS];
    float median;
};

// The peak that SHORTLIST threads reach.
FN float median_peak(float peak, Place at, SHARED ShortlistScratch& scratch) {
    u32 index = thread_index(at);
    scratch.peaks[index] = peak;
    barrier();

    u32 rank = 0;
    for (u32 quad = 0; quad < SHORTLIST_THREADS / 4; quad++) {
        f32x4 others = ((SHARED const f32x4*)scratch.peaks)[quad];
        UNROLL for (u32 i = 0; i < 4; i++) rank += precedes(others[i], 4 * quad + i, peak, index);
    }
    if (rank == SHORTLIST - 1) scratch.median = peak;
    barrier();
    return scratch.median;
}

// The number of the lowest bit that is set. As a float, that bit alone has it in its exponent.
FN u32 lowest_bit(u32 bits) { return (bits_of(float(bits & (0 - bits))) >> 23) - 127; }

// Puts the thread's logits that reach the median into `found`, and returns how many there are.
FN u32 find_candidates(CONSTANT Args& args, Place at, SHARED ShortlistScratch& scratch) {
    float peaks[BANDS];
    float peak = VERY_LOW;
    UNROLL for (u32 band = 0; band < BANDS; band++) peaks[band] = *thread_peaks(args, at, band);
    UNROLL for (u32 band = 0; band < BANDS; band++) peak = larger(peak, peaks[band]);
    float median = median_peak(peak, at, scratch);

    // With a list of its own, a lane does not wait while the others read their bands.
    u32 bands = 0;
    UNROLL for (u32 band = 0; band < BANDS; band++) bands |= u32(peaks[band] >= median) << band;

    u32 index = thread_index(at);
    u32 count = 0;
    for (; bands != 0; bands &= bands - 1) {
        u32 first = lowest_bit(bands) * TURN_LOGITS + index;
        for (; first < args.rows; first += BANDS * TURN_LOGITS) {
            float logits[LOGITS_AT_ONCE];
            load_logits(args, at.block_y, first, logits);
            UNROLL for (u32 i = 0; i < LOGITS_AT_ONCE; i++) {
                if (!(logits[i] >= median && logits[i] > VERY_LOW)) continue;
                Candidate candidate = {first + i * SHORTLIST_THREADS, logits[i]};
                u32 place = smaller(count++, THREAD_CANDIDATES - 1);
                scratch.found[index * THREAD_CANDIDATES + place] = candidate;
            }
        }
    }
    return count;
}

// A block_y takes one token, and writes its shortlist with the best first.
FN void write_shortlist(CONSTANT Args& args, Place at, SHARED ShortlistScratch& scratch) {
    enum : u32 { CAPACITY = SHORTLIST_THREADS * THREAD_CANDIDATES, RANKED_AT_ONCE = 16 };
    admit_next_kernel();
    await_previous_kernel();

    u32 index = thread_index(at);
    u32 count = find_candidates(args, at, scratch);
    u32 claimed = count > THREAD_CANDIDATES ? CAPACITY + 1 : count;
    Span span = allot<SHORTLIST_WARPS>(claimed, at, scratch.counts);
    u32 total = span.total > CAPACITY ? 0 : span.total;
    for (u32 i = 0; total > 0 && i < count; i++) {
        scratch.gathered[span.start + i] = scratch.found[index * THREAD_CANDIDATES + i];
    }
    barrier();

    // The list is sorted in shared memory, so that it crosses to the host in a few large writes.
    SHARED Candidate* sorted = scratch.found;
    for (u32 i = index; i < total; i += SHORTLIST_THREADS) {
        Candidate own = scratch.gathered[i];
        u32 rank = 0;
        for (u32 first = 0; first < total; first += RANKED_AT_ONCE) {
            UNROLL for (u32 j = 0; j < RANKED_AT_ONCE; j++) {
                Candidate other = scratch.gathered[first + j];
                bool is_listed = first + j < total;
                rank += is_listed & precedes(other.logit, other.token, own.logit, own.token);
            }
        }
        sorted[rank] = own;
    }
    barrier();

    if (index >= SHORTLIST) return;
    Candidate candidate = {NO_TOKEN, 0};
    if (index < total) candidate = sorted[index];
    args.shortlists[at.block_y * SHORTLIST + index] = candidate;
}
