// Stands in for NVIDIA's management library, on a machine with an sm_120 and an sm_75 card.

#include <stdint.h>
#include <stdio.h>

enum { SUCCESS, TESLA = 2, GEFORCE = 5 };

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "580.65.06");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index == 0 ? 120 : 75;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
    *major = device / 10;
    *minor = device % 10;
    return SUCCESS;
}

int nvmlDeviceGetBrand(uintptr_t device, unsigned *brand) {
    *brand = device == 120 ? GEFORCE : TESLA;
    return SUCCESS;
}
