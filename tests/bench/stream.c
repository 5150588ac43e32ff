// The least that averaging can cost: reads the mapped sources and writes the result, with no arithmetic to speak of.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t Line __attribute__((vector_size(64)));

#ifdef __x86_64__
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif

WIDEST static void combine(char *out, const char *const *sources, size_t count, size_t size) {
    for (size_t offset = 0; offset < size; offset += sizeof(Line)) {
        Line total = {0}, line;
        for (size_t i = 0; i < count; i++) {
            memcpy(&line, sources[i] + offset, sizeof line);
            total ^= line;
        }
        memcpy(out + offset, &total, sizeof total);
    }
}

// size is a multiple of 64.
__attribute__((visibility("default"))) void stream(char *out, const char *const *sources, size_t count, size_t size) {
    combine(out, sources, count, size);
}
