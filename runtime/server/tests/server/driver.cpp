// A stand-in for libcuda and for libamdhip64. Device memory is host memory, and kernels run on the
// CPU. It aborts on a misuse that a real driver might let pass.
//
// Settings are in the environment:
//   GPUS          the devices' architectures, such as "sm_75 sm_120"
//   CUDA_VERSION  what cuDriverGetVersion gives
//   KERNELS       a library of the kernels in their CPU dialect
//   IDLE_GPU      the number of a device whose launches do nothing
//   NO_QUEUES     if set, no stream can be created
// A "module" is text that lists the architectures that it serves, between < and >.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <set>
#include <sstream>
#include <string>
#include <vector>

// For `Args`, which a driver copies at each launch.
#include "../../../kernels/dialect/dialect.h"

#include "../../../kernels/common.h"

enum {
    OK = 0,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    NO_BINARY = 209,
    NOT_FOUND = 500,
};
enum { CUDA_CORES = 16, HIP_CORES = 63, CUDA_MAJOR = 75, CUDA_MINOR = 76 };

using Kernel = void (*)(const Args*, unsigned, unsigned, unsigned);

struct Launch {
    Kernel kernel;
    unsigned blocks_x, blocks_y, threads;
    Args args;
};

using Launches = std::vector<Launch>;

// Launches wait in `pending` until the stream is synchronized.
struct Stream {
    Launches pending;
    Launches* capture = nullptr;
};

struct LaunchConfig {
    unsigned blocks[3], threads[3], shared_bytes;
    Stream* stream;
};

struct Gpu {
    std::string target;
    int retained = 0;
    // What has been created in its context and not yet released.
    std::set<void*> objects;
};

static std::vector<Gpu> gpus;
static thread_local Gpu* current;

static void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "driver misused: %s\n", message);
    abort();
}

static int setting(const char* name, int fallback) {
    const char* value = getenv(name);
    return value ? atoi(value) : fallback;
}

// 90 for sm_90, and 0 for AMD's.
static int capability(const Gpu& gpu) {
    int number = 0;
    sscanf(gpu.target.c_str(), "sm_%d", &number);
    return number;
}

static Gpu& context() {
    require(current && current->retained, "the thread has no context");
    return *current;
}

template <class T>
static T* created(T* object) {
    context().objects.insert(object);
    return object;
}

template <class T>
static T* released(T* object) {
    require(context().objects.erase(object), "released what the context does not hold");
    return object;
}

// Exports one function under both vendors' names.
#define BOTH(cuda, hip, ...)                                       \
    extern "C" int hip(__VA_ARGS__) __attribute__((alias(#cuda))); \
    extern "C" int cuda(__VA_ARGS__)

BOTH(cuInit, hipInit, unsigned) {
    if (gpus.empty()) {
        std::istringstream targets(getenv("GPUS"));
        for (std::string target; targets >> target;) gpus.push_back({target});
    }
    return gpus.empty() ? NO_DEVICE : OK;
}

extern "C" int cuDriverGetVersion(int* version) {
    *version = setting("CUDA_VERSION", 13000);
    return OK;
}

BOTH(cuGetErrorString, hipDrvGetErrorString, int status, const char** text) {
    if (status == INVALID_IMAGE) *text = "device kernel image is invalid";
    return OK;
}

BOTH(cuDeviceGetCount, hipGetDeviceCount, int* count) {
    *count = gpus.size();
    return OK;
}

BOTH(cuDeviceGet, hipDeviceGet, int* device, int ordinal) {
    *device = ordinal;
    return OK;
}

BOTH(cuDeviceGetName, hipDeviceGetName, char* name, int length, int device) {
    snprintf(name, length, "Card %d", device);
    return OK;
}

BOTH(cuDeviceGetAttribute, hipDeviceGetAttribute, int* value, int attribute, int device) {
    int sm = capability(gpus.at(device));
    bool is_cuda = sm > 0;
    if (is_cuda && attribute == CUDA_MAJOR) {
        *value = sm / 10;
    } else if (is_cuda && attribute == CUDA_MINOR) {
        *value = sm % 10;
    } else {
        require(attribute == (is_cuda ? CUDA_CORES : HIP_CORES), "unknown attribute");
        *value = 2;
    }
    return OK;
}

extern "C" int hipGetDevicePropertiesR0600(char* properties, int device) {
    enum { BYTES = 1472, ARCHITECTURE_AT = 1160 };
    memset(properties, 1, BYTES);
    strcpy(properties + ARCHITECTURE_AT, gpus.at(device).target.c_str());
    return OK;
}

BOTH(cuDevicePrimaryCtxRetain, hipDevicePrimaryCtxRetain, Gpu** handle, int device) {
    *handle = &gpus.at(device);
    (*handle)->retained++;
    return OK;
}

BOTH(cuDevicePrimaryCtxRelease_v2, hipDevicePrimaryCtxRelease, int device) {
    Gpu& gpu = gpus.at(device);
    gpu.retained--;
    require(gpu.retained >= 0, "released a context twice");
    require(gpu.retained > 0 || gpu.objects.empty(), "something was never released");
    return OK;
}

BOTH(cuCtxSetCurrent, hipCtxSetCurrent, Gpu* handle) {
    current = handle;
    return OK;
}

BOTH(cuMemGetInfo_v2, hipMemGetInfo, size_t* free, size_t* total) {
    context();
    *free = 1 << 30;
    *total = 1 << 30;
    return OK;
}

BOTH(cuMemAlloc_v2, hipMalloc, void** address, size_t bytes) {
    // New memory is not clear. As floats, these bits are NaN.
    *address = memset(created(malloc(bytes)), 0xff, bytes);
    return OK;
}

BOTH(cuMemFree_v2, hipFree, void* address) {
    free(released(address));
    return OK;
}

BOTH(cuMemsetD8_v2, hipMemsetD8, void* address, unsigned char value, size_t bytes) {
    memset(address, value, bytes);
    return OK;
}

BOTH(cuMemcpyHtoD_v2, hipMemcpyHtoD, void* address, const void* source, size_t bytes) {
    memcpy(address, source, bytes);
    return OK;
}

BOTH(cuMemHostAlloc, hipHostMalloc, void** host, size_t bytes, unsigned) {
    return cuMemAlloc_v2(host, bytes);
}

BOTH(cuMemFreeHost, hipHostFree, void* host) { return cuMemFree_v2(host); }

BOTH(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, void** address, void* host, unsigned) {
    *address = host;
    return OK;
}

BOTH(cuModuleLoadData, hipModuleLoadData, char** module, const char* image) {
    if (image[0] != '<' || setting("CUDA_VERSION", 13000) < 13000) return INVALID_IMAGE;

    std::string served(image, strchr(image, '>'));
    std::string target = context().target.substr(0, context().target.find(':'));
    if (served.find(target) == std::string::npos) return NO_BINARY;
    *module = created(new char);
    return OK;
}

BOTH(cuModuleUnload, hipModuleUnload, char* module) {
    delete released(module);
    return OK;
}

BOTH(cuModuleGetFunction, hipModuleGetFunction, void** function, char*, const char* name) {
    *function = dlsym(dlopen(getenv("KERNELS"), RTLD_NOW), name);
    return *function ? OK : NOT_FOUND;
}

extern "C" int cuFuncGetAttribute(int* value, int attribute, Kernel) {
    enum { PTX_VERSION = 5 };
    require(attribute == PTX_VERSION, "unknown attribute");
    *value = capability(context());
    return OK;
}

BOTH(cuStreamCreate, hipStreamCreateWithFlags, Stream** stream, unsigned) {
    if (getenv("NO_QUEUES")) return OUT_OF_MEMORY;
    *stream = created(new Stream);
    return OK;
}

BOTH(cuStreamDestroy_v2, hipStreamDestroy, Stream* stream) {
    delete released(stream);
    return OK;
}

BOTH(cuStreamSynchronize, hipStreamSynchronize, Stream* stream) {
    require(!stream->capture, "waited for a stream that is being captured");
    bool is_idle = &context() - gpus.data() == setting("IDLE_GPU", -1);
    if (!is_idle) {
        for (const Launch& launch : stream->pending) {
            launch.kernel(&launch.args, launch.blocks_x, launch.blocks_y, launch.threads);
        }
    }
    stream->pending.clear();
    return OK;
}

BOTH(cuLaunchKernel, hipModuleLaunchKernel, Kernel kernel, unsigned blocks_x, unsigned blocks_y,
     unsigned, unsigned threads, unsigned, unsigned, unsigned, Stream* stream, Args** args, void*) {
    require(context().objects.count(stream), "the stream is not the context's");
    Launches& list = stream->capture ? *stream->capture : stream->pending;
    list.push_back({kernel, blocks_x, blocks_y, threads, **args});
    return OK;
}

// CUDA 11.8 added this function.
#ifndef BEFORE_CUDA_11_8
extern "C" int cuLaunchKernelEx(const LaunchConfig* config, Kernel kernel, Args** args, void*) {
    require(capability(context()) >= 90, "launches cannot overlap before sm_90");
    return cuLaunchKernel(kernel, config->blocks[0], config->blocks[1], 1, config->threads[0], 1, 1,
                          0, config->stream, args, nullptr);
}
#endif

extern "C" int cuStreamBeginCapture_v2(Stream* stream, int) {
    stream->capture = created(new Launches);
    return OK;
}

extern "C" int cuStreamEndCapture(Stream* stream, Launches** capture) {
    *capture = stream->capture;
    stream->capture = nullptr;
    return OK;
}

extern "C" int cuGraphDestroy(Launches* capture) {
    delete released(capture);
    return OK;
}

extern "C" int cuGraphInstantiateWithFlags(Launches** graph, Launches* capture, unsigned long) {
    *graph = created(new Launches(*capture));
    return OK;
}

extern "C" int cuGraphLaunch(Launches* graph, Stream* stream) {
    stream->pending.insert(stream->pending.end(), graph->begin(), graph->end());
    return OK;
}

extern "C" int cuGraphExecDestroy(Launches* graph) { return cuGraphDestroy(graph); }
