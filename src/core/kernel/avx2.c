#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx2.h"
#include "core/kernel/x86_mix.h"

VECTOR void avx2_mix(const KernelJob *job) {
    x86_mix(job);
}
#endif
