/* Stands in for libcuda.so.1: prints the calls that matter, and runs no kernel. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LOG(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), 0)
enum { OUT_OF_MEMORY = 2, NO_CONTEXT = 201, PRIMARY = 0xC0, POOL = 0xB0 };

static __thread intptr_t contexts[8], depth;
static int64_t *failure_record;

static int succeed(void) { return 0; }
static int get_device(int *device, int ordinal) { return *device = ordinal, 0; }
static int get_attribute(int *value, int which, int device) { return *value = which == 16 ? 132 : -1, 0; }
static int get_error_name(int error, const char **name) { return *name = "MOCK_ERROR", 0; }
static int retain(intptr_t *context, int device) { return *context = PRIMARY, 0; }
static int get_context(intptr_t *context) { return *context = contexts[depth], 0; }
static int push(intptr_t context) { return contexts[++depth] = context, 0; }
static int pop(intptr_t *context) { return depth--, 0; }
static int host_alloc(void **memory, size_t bytes, unsigned flags) {
    return *memory = failure_record = memset(malloc(bytes), 1, bytes), 0;
}
static int create_pool(intptr_t *pool, const int *properties) {
    *pool = POOL;
    return LOG("pool %d %d %d %d", properties[0], properties[1], properties[2], properties[3]);
}
static int allocate(void **memory, size_t bytes, intptr_t pool, intptr_t stream) {
    if (pool != POOL || bytes >> 40) return OUT_OF_MEMORY;
    *memory = calloc(bytes, 1);
    return LOG("allocate %zu on %ld", bytes, stream);
}
static int release(void *memory, intptr_t stream) { return free(memory), LOG("free on %ld", stream); }
static int copy(void *host, void *device, size_t bytes, intptr_t stream) {
    return memcpy(host, device, bytes), LOG("copy %zu on %ld", bytes, stream);
}
static int wait_for(intptr_t stream) { return LOG("wait for %ld", stream); }
static int load(const char **module, const char *ptx) {
    return contexts[depth] != PRIMARY ? NO_CONTEXT : (*module = ptx, LOG("load"));
}
static int get_function(const char **function, const char *module, const char *name) {
    return *function = name, !strstr(module, name);
}

/* With MOCK_SITE set, a launch fails that check. */
static int launch(const char *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, intptr_t stream, int64_t **parameters, void *extra) {
    if (contexts[depth] != PRIMARY) return NO_CONTEXT;
    if (gy * gz * by * bz != 1 || shared || extra) return 1;
    if (getenv("MOCK_SITE")) failure_record[0] = 1, failure_record[1] = atoll(getenv("MOCK_SITE"));
    return LOG("launch %s %u x %u on %ld with %ld", function, gx, bx, stream, *parameters[0]);
}

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
    static const struct { const char *name; void *function; } table[] = {
        {"cuCtxGetCurrent", get_context}, {"cuCtxPopCurrent", pop}, {"cuCtxPushCurrent", push},
        {"cuCtxSynchronize", succeed}, {"cuDeviceGet", get_device},
        {"cuDeviceGetAttribute", get_attribute}, {"cuDevicePrimaryCtxRetain", retain},
        {"cuGetErrorName", get_error_name}, {"cuGetProcAddress", cuGetProcAddress_v2},
        {"cuInit", succeed}, {"cuLaunchKernel", launch}, {"cuMemAllocFromPoolAsync", allocate},
        {"cuMemFreeAsync", release}, {"cuMemHostAlloc", host_alloc}, {"cuMemPoolCreate", create_pool},
        {"cuMemPoolSetAttribute", succeed}, {"cuMemcpyDtoHAsync", copy},
        {"cuModuleGetFunction", get_function}, {"cuModuleLoadData", load},
        {"cuStreamSynchronize", wait_for},
    };
    if (status) *status = 0;
    *found = NULL;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(table[i].name, name)) *found = table[i].function;
    return 0;
}
