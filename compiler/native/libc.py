"""The part of the C library that the services use."""

from klc.compiler.native.words import External, NativeModule


class WeakExternal(External):
    """A function whose address is null in a program that was linked without it."""

    def define(self, module: NativeModule, linkage: str) -> None:
        module.add(f'declare extern_weak i64 @"{self.name}"({self._parameters()}) nobuiltin')


malloc = External("malloc", 1)
posix_memalign = External("posix_memalign", 3)
free = External("free", 1)
madvise = External("madvise", 3)
memcmp = External("memcmp", 3)
memset = External("memset", 3)
dprintf = External("dprintf", 2, variadic=True)
snprintf = External("snprintf", 3, variadic=True)
strchr = External("strchr", 2)
strrchr = External("strrchr", 2)
strcspn = External("strcspn", 2)
strstr = External("strstr", 2)

fopen = External("fopen", 2)
fgets = External("fgets", 3)
fscanf = External("fscanf", 2, variadic=True)
fclose = External("fclose", 1)

# Before glibc 2.34 it needs `-ldl`, which programs that export for the CPU need not give.
dlsym = WeakExternal("dlsym", 2)

getpid = External("getpid", 0)
sched_getaffinity = External("sched_getaffinity", 3)
sched_yield = External("sched_yield", 0)
usleep = External("usleep", 1)

pthread_attr_init = External("pthread_attr_init", 1)
pthread_attr_setstacksize = External("pthread_attr_setstacksize", 2)
pthread_attr_destroy = External("pthread_attr_destroy", 1)
pthread_create = External("pthread_create", 4)
pthread_setaffinity_np = External("pthread_setaffinity_np", 3)
pthread_self = External("pthread_self", 0)
pthread_mutex_init = External("pthread_mutex_init", 2)
pthread_mutex_lock = External("pthread_mutex_lock", 1)
pthread_mutex_unlock = External("pthread_mutex_unlock", 1)
pthread_cond_init = External("pthread_cond_init", 2)
pthread_cond_wait = External("pthread_cond_wait", 2)
pthread_cond_signal = External("pthread_cond_signal", 1)

# Only exported code uses these.
strlen = External("strlen", 1)
getenv = External("getenv", 1)
strtol = External("strtol", 3)
pthread_atfork = External("pthread_atfork", 3)
pthread_once = External("pthread_once", 2)
dlopen = External("dlopen", 2)
