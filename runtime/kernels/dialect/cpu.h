// Runs the kernels on the host, for tests. Each GPU thread is a fiber, and the fibers take turns in
// a fixed order. A warp runs from one barrier to the next before its neighbour starts, so a missing
// barrier gives a wrong result.
#pragma once

// The fortified longjmp would take a jump between two stacks for an error.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define FN static inline
#define SHARED_VARIABLE static thread_local
#define HERE fibers::here()

// Each kernel is exported as a function that runs a whole grid.
#define KERNEL(name, warps, resident)                                                          \
    static void name##_thread(const Args& args);                                               \
    extern "C" void name(const Args* args, u32 blocks_x, u32 blocks_y, u32 threads) {          \
        fibers::require(threads == 32 * (warps), "the host's block size is wrong for " #name); \
        fibers::run(name##_thread, *args, blocks_x, blocks_y, threads);                        \
    }                                                                                          \
    static void name##_thread(const Args& args)

#include "vectors.h"

struct Args;

namespace fibers {

enum { MAX_THREADS = 1024, STACK_BYTES = 64 << 10 };

struct Fiber {
    jmp_buf registers;
    bool started, returned;
    u32 shuffles;  // how many it has taken part in
    u32 block;     // the block that it is running
    // Its values for shuffles. A lane may offer the next before all others have read this one.
    u32 offered[2];
    SquareRow offered_rows[2];
    alignas(16) char stack[STACK_BYTES];
};

struct Grid {
    void (*kernel)(const Args&);
    const Args* args;
    u32 blocks_x, blocks, threads;
    u32 current;  // the fiber that is running
    jmp_buf caller;
    Fiber fibers[MAX_THREADS];
};

static thread_local Grid* grid;

static void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    abort();
}

static void run_blocks();

// Resumes a fiber, or starts it on its own stack.
[[noreturn]] static void enter(u32 index) {
    grid->current = index;
    Fiber& fiber = grid->fibers[index];
    if (fiber.started) _longjmp(fiber.registers, 1);

    fiber.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, run_blocks, 0);
    setcontext(&context);
    abort();
}

__attribute__((noinline)) static void yield_to(u32 index) {
    if (!_setjmp(grid->fibers[grid->current].registers)) enter(index);
}

// Waits for the other threads, at a barrier or having returned from the kernel.
static void await_block(bool returned) {
    Fiber& self = grid->fibers[grid->current];
    Fiber& first_lane = grid->fibers[grid->current / 32 * 32];
    self.returned = returned;
    require(returned == grid->fibers[0].returned, "threads of a block skipped a barrier");
    require(self.shuffles == first_lane.shuffles, "lanes of a warp skipped a shuffle");
    yield_to((grid->current + 1) % grid->threads);
}

// What each fiber does: it runs the same thread of every block in turn.
static void run_blocks() {
    Fiber& self = grid->fibers[grid->current];
    for (; self.block < grid->blocks; self.block++) {
        grid->kernel(*grid->args);
        await_block(true);
    }
    _longjmp(grid->caller, 1);
}

static void run(void (*kernel)(const Args&), const Args& args, u32 blocks_x, u32 blocks_y,
                u32 threads) {
    grid = static_cast<Grid*>(calloc(1, sizeof(Grid)));
    grid->kernel = kernel;
    grid->args = &args;
    grid->blocks_x = blocks_x;
    grid->blocks = blocks_x * blocks_y;
    grid->threads = threads;

    if (!_setjmp(grid->caller)) enter(0);
    free(grid);
}

static Place here() {
    u32 block = grid->fibers[grid->current].block;
    return {grid->current % 32, grid->current / 32, block % grid->blocks_x, block / grid->blocks_x};
}

}  // namespace fibers

FN void barrier() { fibers::await_block(false); }

FN u32 shuffle(u32 value, u32 lane) {
    fibers::Grid& grid = *fibers::grid;
    u32 self = grid.current;
    u32 first_lane = self / 32 * 32;
    u32 slot = grid.fibers[self].shuffles++ % 2;
    grid.fibers[self].offered[slot] = value;

    // When this fiber's turn comes again, every lane of the warp has made its offer.
    fibers::yield_to(first_lane + (self + 1) % 32);
    return grid.fibers[first_lane + lane].offered[slot];
}

FN float power_of_two(float x) { return __builtin_exp2f(x); }
FN float reciprocal(float x) { return 1 / x; }
FN float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }

FN int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    for (u32 shift = 0; shift < 32; shift += 8) {
        int x = (unsigned_bytes >> shift) & 0xff;
        int y = static_cast<signed char>(signed_bytes >> shift);
        sum += x * y;
    }
    return sum;
}

FN u32 half_bits(float x) {
    if (x > F16_MAX) x = F16_MAX;
    if (x < -F16_MAX) x = -F16_MAX;
    return __builtin_bit_cast(u16, _Float16(x));
}

FN u32 pack_halves(float low, float high) { return half_bits(low) | (half_bits(high) << 16); }

FN u32 add_halves(u32 x, u32 y) {
    return pack_halves(low_half(x) + low_half(y), high_half(x) + high_half(y));
}

#define HAS_SUBNORMAL_HALVES
FN u32 fma_halves(u32 x, u32 y, u32 z) {
    float low = low_half(x) * low_half(y) + low_half(z);
    float high = high_half(x) * high_half(y) + high_half(z);
    return pack_halves(low, high);
}

// The tests compile the kernels twice, once with -DHAS_WMMA.
#ifdef HAS_WMMA
// Every lane offers its row, and `rows` gets the 16 rows of the square.
FN void gather_square(const SquareRow& own, SquareRow* rows) {
    fibers::Grid& grid = *fibers::grid;
    u32 self = grid.current;
    fibers::Fiber* warp = &grid.fibers[self / 32 * 32];
    u32 slot = grid.fibers[self].shuffles++ % 2;
    grid.fibers[self].offered_rows[slot] = own;

    fibers::yield_to(self / 32 * 32 + (self + 1) % 32);
    for (u32 row = 0; row < 16; row++) rows[row] = warp[row].offered_rows[slot];
    bool halves_agree = memcmp(&own, &rows[self % 16], sizeof own) == 0;
    fibers::require(halves_agree, "the halves of a warp hold different operands");
}

FN void multiply_squares(const SquareRow& left, const SquareRow& right, f32x8& sums) {
    SquareRow left_rows[16];
    gather_square(left, left_rows);
    SquareRow right_rows[16];
    gather_square(right, right_rows);

    u32 lane = fibers::here().lane;
    for (u32 value = 0; value < 8; value++) {
        for (u32 word = 0; word < 8; word++) {
            u32 x = left_rows[2 * value + lane / 16].units[word / 4][word % 4];
            u32 y = right_rows[lane % 16].units[word / 4][word % 4];
            sums[value] += low_half(x) * low_half(y) + high_half(x) * high_half(y);
        }
    }
}
#endif

#include "portable.h"
