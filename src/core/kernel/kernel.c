#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include <cpuid.h>

static size_t count_vector_kernels(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !(ecx & bit_F16C))
        return 0;
    return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
}
#else
static size_t count_vector_kernels(void) {
    return 1;
}
#endif

static void portable_mix(const KernelJob *job) {
    portable_mix_range(job, 0, job->count);
}

/* Slowest first. */
static const Kernel KERNELS[] = {
    {"portable", portable_mix, NULL},
#if defined(__x86_64__)
    {"avx2", avx2_mix, avx2_distances},
    {"avx512", avx512_mix, avx2_distances},
#elif defined(__aarch64__)
    {"neon", neon_mix, neon_distances},
#endif
};

Error *kernel_choose(const char *name, const Kernel **kernel) {
    size_t count = min_u64(1 + count_vector_kernels(), COUNT_OF(KERNELS));
    if (!name || strcmp(name, "auto") == 0)
        name = KERNELS[count - 1].name;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(KERNELS[i].name, name) == 0) {
            *kernel = &KERNELS[i];
            return NULL;
        }
    }
    return error_usage("this CPU has no \"%s\" kernel; use --cpu auto or --cpu portable", name);
}
