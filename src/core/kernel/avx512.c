#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx512.h"
#include "core/kernel/x86_mix.h"

VECTOR void avx512_mix(const KernelJob *job) {
    x86_mix(job);
}
#endif
