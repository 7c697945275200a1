/* Preloaded, it stands in for a host of 64 CPUs whose control groups lie under $MOCK_ROOT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *mask) {
    return memset(mask, 0, bytes), memset(mask, 0xFF, 8), 0;
}

FILE *fopen(const char *name, const char *mode) {
    char moved[4096];
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    if (!getenv("MOCK_ROOT") || !strstr(name, "/cgroup")) return real(name, mode);
    snprintf(moved, sizeof moved, "%s%s", getenv("MOCK_ROOT"), name);
    return real(moved, mode);
}
