#pragma once

extern "C" const char *scale_edition();

// Multiplies 1, 2, 3 and 4 by `factor` on the GPU and adds them up.
// Returns 0, or an error of CUDA or cuBLAS.
extern "C" int scale_and_sum(float factor, float *sum);

// The compute capability of the GPU that it uses: 90 for sm_90.
extern "C" int scale_capability();
