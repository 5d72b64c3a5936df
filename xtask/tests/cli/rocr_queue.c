// Usage: rocr_queue MAJOR MINOR STEPPING COMPUTE_UNITS [ROCR] HIP
//
// Loads the libraries in that order, as the runtime does. Then it has the ROCr that HIP got create a
// compute queue for such a GPU, and prints the sizes that it sends to Linux: the control stack's and
// the save area's. The functions that need a GPU are replaced.
// ROCr exports none of these, so the compiler is given their offsets as AT_<name>.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/ioctl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, SIMDS_PER_UNIT = 2, AQL_QUEUE = 21 };

// The fields of HsaNodeProperties that are read, as indexes of 32-bit words.
enum { NUM_F_COMPUTE_CORES = 1, NUM_SIMD_PER_CU = 15, NUM_XCC = 87 };

// From <linux/kfd_ioctl.h>, which needs libdrm's headers.
enum { CREATE_QUEUE = 2 };
struct kfd_ioctl_create_queue_args {
    char earlier_fields[80];
    uint32_t ctx_save_restore_size;
    uint32_t ctl_stack_size;
};

static char *base;
static uint32_t version;
static uint32_t compute_units;

static int validate_node(uint32_t node, uint32_t *gpu) {
    *gpu = node;
    return 0;
}

static uint32_t node_version(void) { return version; }

static int node_properties(uint32_t node, uint32_t *properties) {
    properties[NUM_F_COMPUTE_CORES] = compute_units * SIMDS_PER_UNIT;
    properties[NUM_SIMD_PER_CU] = SIMDS_PER_UNIT;
    properties[NUM_XCC] = 1;
    return 0;
}

// The library uses the rest of the last page.
static void *allocate(uint32_t bytes) { return calloc(1, bytes + PAGE); }

static void print_request(int file, unsigned long request,
                          struct kfd_ioctl_create_queue_args *queue) {
    if (_IOC_NR(request) != CREATE_QUEUE) abort();
    printf("%u %u\n", queue->ctl_stack_size, queue->ctx_save_restore_size);
    exit(0);
}

// Makes the library's function at `offset` jump to `replacement`.
static void replace(size_t offset, void *replacement) {
    const char jump_to_next_word[] = {0xff, 0x25, 0, 0, 0, 0};
    char *page = base + offset / PAGE * PAGE;
    if (mprotect(page, 2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) abort();
    memcpy(base + offset, jump_to_next_word, sizeof jump_to_next_word);
    memcpy(base + offset + sizeof jump_to_next_word, &replacement, sizeof replacement);
}

int main(int count, char **arguments) {
    version = atoi(arguments[1]) << 16 | atoi(arguments[2]) << 8 | atoi(arguments[3]);
    compute_units = atoi(arguments[4]);

    void *last_library = NULL;
    for (int i = 5; i < count; i++) {
        last_library = dlopen(arguments[i], RTLD_LAZY);
        if (!last_library) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
    }
    Dl_info rocr;
    if (!dladdr(dlsym(last_library, "hsa_init"), &rocr)) abort();
    base = rocr.dli_fbase;

    replace(AT_hsakmt_validate_nodeid, validate_node);
    replace(AT_hsakmt_get_gfxv_by_node_id, node_version);
    replace(AT_hsaKmtGetNodeProperties, node_properties);
    replace(AT_hsakmt_allocate_exec_aligned_memory_gpu, allocate);
    replace(AT_hsakmt_ioctl, print_request);
    *(unsigned long *)(base + AT_hsakmt_kfd_open_count) = 1;
    *(int *)(base + AT_hsakmt_page_size) = PAGE;

    int (*create_queue)(uint32_t node, int type, uint32_t percentage, int priority, uint32_t engine,
                        void *ring, uint64_t ring_bytes, void *event, void *resource) =
        (void *)(base + AT_hsaKmtCreateQueueExt);
    uint64_t resource[8] = {0};
    int status = create_queue(1, AQL_QUEUE, 100, 0, 0, allocate(PAGE), PAGE, NULL, resource);
    fprintf(stderr, "no request was sent: status %d\n", status);
    return 1;
}
