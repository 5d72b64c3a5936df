// What the three dialects that are ordinary C++ have in common. FN is already defined.
#pragma once

#define DEVICE
#define SHARED
#define THREAD
#define CONSTANT const

typedef u32 u32x2 __attribute__((vector_size(8), may_alias));
typedef u32 u32x4 __attribute__((vector_size(16), may_alias));
typedef float f32x2 __attribute__((vector_size(8), may_alias));
typedef float f32x4 __attribute__((vector_size(16), may_alias));
typedef float f32x8 __attribute__((vector_size(32), may_alias));

// Sixteen f16: a row of an operand of multiply_squares.
struct SquareRow {
    u32x4 units[2];
};

FN u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
FN float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
FN float larger(float x, float y) { return __builtin_fmaxf(x, y); }

FN float low_half(u32 pair) { return __builtin_bit_cast(_Float16, u16(pair)); }
FN float high_half(u32 pair) { return low_half(pair >> 16); }
