// A stand-in for ROCr that says when it is loaded. The compiler is given its NAME.

#include <stdio.h>

__attribute__((constructor)) static void announce() { fputs("started the " NAME " ROCr\n", stderr); }
