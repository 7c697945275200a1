/* Stands in for libcuda.so.1: prints the calls that matter, and runs no kernel.
   MOCK_VERSION is the driver's version of CUDA. With MOCK_NO_POOLS set the GPU has no memory pools,
   and with MOCK_BUSY set no event has passed. Stream 0 in the log is the legacy stream. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LOG(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), 0)
#define STREAM (stream == LEGACY ? 0 : stream)
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { LEGACY = 1, PER_THREAD = 2, PRIMARY = 0xC0, POOL = 0xB0, EVENT = 0xE0 };

static __thread intptr_t contexts[8], depth;
static int64_t *failure_record;

static int succeed(void) { return 0; }
static int get_device(int *device, int ordinal) { return *device = ordinal, 0; }
static int version(void) { return getenv("MOCK_VERSION") ? atoi(getenv("MOCK_VERSION")) : 13990; }
static int get_version(int *found) { return *found = version(), 0; }
static int count_devices(int *count) { return *count = 4, 0; }
static int get_name(char *name, int bytes, int device) { return strcpy(name, "Mock"), 0; }
static int get_memory(size_t *bytes, int device) { return *bytes = 1 << 30, 0; }
static int get_attribute(int *value, int which, int device) {
    *value = which == 16 ? 132 : which == 75 ? 9 : which == 115 ? !getenv("MOCK_NO_POOLS") : 0;
    return 0;
}
static int get_error_name(int error, const char **name) { return *name = "MOCK_ERROR", 0; }
static int retain(intptr_t *context, int device) { return *context = PRIMARY, 0; }
static int get_context(intptr_t *context) { return *context = contexts[depth], 0; }
static int push(intptr_t context) { return contexts[++depth] = context, 0; }
static int pop(intptr_t *context) { return depth--, 0; }
static int host_alloc(void **memory, size_t bytes, unsigned flags) {
    return *memory = failure_record = memset(malloc(bytes), 1, bytes), 0;
}
static int create_pool(intptr_t *pool, const int *properties) {
    if (getenv("MOCK_NO_POOLS")) return NOT_SUPPORTED;
    *pool = POOL;
    return LOG("pool %d %d %d %d", properties[0], properties[1], properties[2], properties[3]);
}
static int allocate(void **memory, size_t bytes, intptr_t pool, intptr_t stream) {
    if (pool != POOL || bytes >> 40) return OUT_OF_MEMORY;
    *memory = calloc(bytes, 1);
    return LOG("allocate %zu on %ld", bytes, STREAM);
}
static int allocate_async(void **memory, size_t bytes, intptr_t stream) {
    return getenv("MOCK_NO_POOLS") ? NOT_SUPPORTED : allocate(memory, bytes, POOL, stream);
}
static int allocate_now(void **memory, size_t bytes) { return *memory = malloc(bytes), LOG("malloc"); }
static int release_now(void *memory) { return free(memory), LOG("mfree"); }
static int release(void *memory, intptr_t stream) { return free(memory), LOG("free on %ld", STREAM); }
static int copy(void *host, void *device, size_t bytes, intptr_t stream) {
    return memcpy(host, device, bytes), LOG("copy %zu on %ld", bytes, STREAM);
}
static int wait_for(intptr_t stream) { return LOG("wait for %ld", STREAM); }
static int move(void *target, void *source, size_t bytes, intptr_t stream) { return LOG("move on %ld", STREAM); }
static int is_capturing(intptr_t stream, int *status) { return *status = 0; }

static int create_event(intptr_t *event, unsigned flags) {
    return contexts[depth] != PRIMARY ? NO_CONTEXT : (*event = EVENT, 0);
}
static int record(intptr_t event, intptr_t stream) { return LOG("record on %ld", STREAM); }
static int follow(intptr_t stream, intptr_t event, unsigned flags) { return LOG("follow on %ld", STREAM); }
static int query(intptr_t event) { return getenv("MOCK_BUSY") ? NOT_READY : 0; }
static int elapsed(float *milliseconds, intptr_t start, intptr_t end) { return *milliseconds = 0.25, 0; }

/* The forms to which stream 0 is the calling thread's own. */
#define OWN (stream ? stream : PER_THREAD)
static int own_allocate(void **memory, size_t bytes, intptr_t stream) { return allocate_async(memory, bytes, OWN); }
static int own_release(void *memory, intptr_t stream) { return release(memory, OWN); }
static int own_copy(void *target, void *source, size_t bytes, intptr_t stream) { return copy(target, source, bytes, OWN); }
static int own_move(void *target, void *source, size_t bytes, intptr_t stream) { return move(target, source, bytes, OWN); }
static int own_wait_for(intptr_t stream) { return wait_for(OWN); }
static int own_record(intptr_t event, intptr_t stream) { return record(event, OWN); }
static int own_follow(intptr_t stream, intptr_t event, unsigned flags) { return follow(OWN, event, flags); }

static int load(const char **module, const char *ptx) {
    return contexts[depth] != PRIMARY ? NO_CONTEXT : (*module = ptx, LOG("load"));
}
static int get_function(const char **function, const char *module, const char *name) {
    return *function = strdup(name), !strstr(module, name);
}

/* With MOCK_SITE set, a launch fails that check. */
static int launch(const char *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, intptr_t stream, int64_t **parameters, void *extra) {
    if (contexts[depth] != PRIMARY) return NO_CONTEXT;
    if (gy * gz * by * bz != 1 || extra) return 1;
    if (getenv("MOCK_SITE")) failure_record[0] = 1, failure_record[1] = atoll(getenv("MOCK_SITE"));
    return LOG("launch %s %u x %u on %ld with %ld", function, gx, bx, STREAM, *parameters[0]);
}

int cuGetProcAddress_v2(const char *name, void **found, int wanted, uint64_t flags, int *status) {
    static const struct { const char *name; void *function, *per_thread; } table[] = {
        {"cuCtxGetCurrent", get_context}, {"cuCtxPopCurrent", pop}, {"cuCtxPushCurrent", push},
        {"cuCtxSynchronize", succeed}, {"cuDeviceGet", get_device},
        {"cuDeviceGetAttribute", get_attribute}, {"cuDevicePrimaryCtxRetain", retain},
        {"cuGetErrorName", get_error_name}, {"cuGetProcAddress", cuGetProcAddress_v2},
        {"cuFuncSetAttribute", succeed}, {"cuTensorMapEncodeTiled", succeed}, {"cuInit", succeed}, {"cuLaunchKernel", launch}, {"cuMemAllocFromPoolAsync", allocate},
        {"cuMemFreeAsync", release, own_release}, {"cuMemHostAlloc", host_alloc}, {"cuMemPoolCreate", create_pool},
        {"cuMemPoolSetAttribute", succeed}, {"cuMemcpyDtoHAsync", copy, own_copy},
        {"cuModuleGetFunction", get_function}, {"cuModuleLoadData", load},
        {"cuStreamSynchronize", wait_for, own_wait_for}, {"cuDriverGetVersion", get_version},
        {"cuDeviceGetCount", count_devices}, {"cuDeviceGetName", get_name},
        {"cuDeviceTotalMem", get_memory}, {"cuMemAlloc", allocate_now}, {"cuMemFree", release_now},
        {"cuMemAllocAsync", allocate_async, own_allocate}, {"cuMemcpyHtoDAsync", copy, own_copy},
        {"cuMemcpyDtoDAsync", move, own_move}, {"cuStreamIsCapturing", is_capturing},
        {"cuEventCreate", create_event}, {"cuEventRecord", record, own_record},
        {"cuStreamWaitEvent", follow, own_follow}, {"cuEventQuery", query},
        {"cuEventSynchronize", succeed}, {"cuEventDestroy", succeed},
        {"cuEventElapsedTime", elapsed}, {"cuThreadExchangeStreamCaptureMode", succeed},
    };
    if (status) *status = 0;
    *found = NULL;
    if (wanted > version()) return INVALID_VALUE;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(table[i].name, name))
            *found = flags == PER_THREAD && table[i].per_thread ? table[i].per_thread : table[i].function;
    return 0;
}
