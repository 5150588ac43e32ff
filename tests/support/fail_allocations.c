/* Preloaded into avgfs to make chosen allocations fail. The test steers it, while it runs, through the shared file
 * $ALLOCATION_PLAN. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    _Atomic int64_t made;
    _Atomic int64_t first, count; /* of those that fail */
    _Atomic int64_t signal;       /* if set, it is sent in place of a failure */
} Plan;

void *real_malloc(size_t size) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *real_realloc(void *memory, size_t size) __asm__("__libc_realloc");
void *real_memalign(size_t alignment, size_t size) __asm__("__libc_memalign");

static Plan *plan;

__attribute__((constructor)) static void map_plan(void) {
    const char *path = getenv("ALLOCATION_PLAN");
    int descriptor = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (plan == MAP_FAILED)
        abort();
    close(descriptor);
    unsetenv("LD_PRELOAD");
}

static bool fails(void) {
    if (!plan)
        return false;
    int64_t number = plan->made++, first = plan->first;
    if (number < first || number - first >= plan->count)
        return false;
    if (plan->signal) {
        kill(getpid(), (int)plan->signal);
        return false;
    }
    errno = ENOMEM;
    return true;
}

void *malloc(size_t size) {
    return fails() ? NULL : real_malloc(size);
}

void *calloc(size_t count, size_t size) {
    return fails() ? NULL : real_calloc(count, size);
}

void *realloc(void *memory, size_t size) {
    return fails() ? NULL : real_realloc(memory, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size) {
    void *fresh = fails() ? NULL : real_memalign(alignment, size);
    if (fresh)
        *memory = fresh;
    return fresh ? 0 : ENOMEM;
}
