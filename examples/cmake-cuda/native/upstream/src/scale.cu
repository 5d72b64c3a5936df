#include <cublas_v2.h>

#include "scale.h"

static __global__ void fill(float *values, float factor) {
    values[threadIdx.x] = factor * (threadIdx.x + 1);
}

const char *scale_edition() { return "as released"; }

int scale_and_sum(float factor, float *sum) {
    constexpr int count = 4;
    float *values;
    int error = cudaMalloc(&values, count * sizeof(float));
    if (error) {
        return error;
    }
    fill<<<1, count>>>(values, factor);

    cublasHandle_t cublas;
    error = cublasCreate(&cublas);
    if (!error) {
        error = cublasSasum(cublas, count, values, 1, sum);
        cublasDestroy(cublas);
    }
    cudaFree(values);
    return error;
}

int scale_capability() {
    cudaDeviceProp device{};
    cudaGetDeviceProperties(&device, 0);
    return 10 * device.major + device.minor;
}
