/* Usage: starved_host STRIDE DESTINATION SOURCE
 * Uses every function of the library while one allocation after another fails, alone and with all that follow it.
 * Prints a line for each time that this leaks or gives a wrong result, and then how often it was refused. */
#include <avgfs.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

void *real_malloc(size_t size) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *real_realloc(void *memory, size_t size) __asm__("__libc_realloc");
void *real_memalign(size_t alignment, size_t size) __asm__("__libc_memalign");
void real_free(void *memory) __asm__("__libc_free");

enum { FOREVER = 1 << 30, MOST_DESCRIPTORS = 60 };

static atomic_long made, live;
static long first_failure = FOREVER, failure_count;

static bool fails(void) {
    long number = made++;
    if (number < first_failure || number - first_failure >= failure_count)
        return false;
    errno = ENOMEM;
    return true;
}

static void *counted(void *memory) {
    live += memory != NULL;
    return memory;
}

void *malloc(size_t size) {
    return fails() ? NULL : counted(real_malloc(size));
}

void *calloc(size_t count, size_t size) {
    return fails() ? NULL : counted(real_calloc(count, size));
}

void *realloc(void *memory, size_t size) {
    return !memory ? malloc(size) : fails() ? NULL : real_realloc(memory, size ? size : 1);
}

int posix_memalign(void **memory, size_t alignment, size_t size) {
    void *fresh = fails() ? NULL : counted(real_memalign(alignment, size));
    if (fresh)
        *memory = fresh;
    return fresh ? 0 : ENOMEM;
}

void free(void *memory) {
    live -= memory != NULL;
    real_free(memory);
}

static int count_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static char result[1 << 20], reference[sizeof result];

static avgfs_error *read_all(const avgfs_view *view) {
    avgfs_error *error = NULL;
    const avgfs_tensor *tensor;
    memset(result, 0, sizeof result);
    for (size_t i = 0, used = 0; !error && (tensor = avgfs_tensor_at(view, i)); i++, used += tensor->size) {
        if (used + tensor->size > sizeof result)
            abort();
        error = avgfs_read(view, &(avgfs_request){.tensor = i, .data = result + used, .size = tensor->size}, 1, NULL);
    }
    return error;
}

/* Gives the cause of the first error, or 0. */
static int use_library(const char *destination, const char *source) {
    avgfs_view *view, *other = NULL;
    char *recipe = NULL, *report = NULL;
    avgfs_error *error =
        avgfs_open((const char *[]){source, NULL}, (const char *[]){"last=2", "threads=1", NULL}, &view);
    error = error ? error : avgfs_at(view, "@last:3", NULL, &other);
    error = error ? error : read_all(other);
    error = error ? error : avgfs_recipe(other, &recipe);
    error = error ? error : avgfs_check(other, NULL, &report);
    error = error ? error : avgfs_export(other, destination, true, NULL, NULL);
    int cause = error ? (int)avgfs_error_cause(error) : 0;
    avgfs_error_free(error);
    avgfs_free(recipe);
    avgfs_free(report);
    avgfs_close(view);
    avgfs_close(other);
    return cause;
}

int main(int count, char **words) {
    /* With so few descriptors the library starts no thread, and so allocates in the same order each time. */
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){MOST_DESCRIPTORS, MOST_DESCRIPTORS});
    setvbuf(stdout, NULL, _IONBF, 0);
    if (count != 4 || use_library(words[2], words[3]))
        return 2;
    memcpy(reference, result, sizeof result);
    long total = made, stride = strtol(words[1], NULL, 10), refusals = 0;
    for (long turn = 0; turn < 2 * total; turn += stride) {
        long blocks = live;
        int descriptors = count_descriptors();
        made = 0;
        first_failure = turn / 2;
        failure_count = turn % 2 ? FOREVER : 1;
        int cause = use_library(words[2], words[3]);
        failure_count = 0;
        bool is_wrong = !cause && memcmp(result, reference, sizeof result) != 0;
        if (live != blocks || count_descriptors() != descriptors || is_wrong)
            printf("allocation %ld%s: cause %d, %ld blocks and %d descriptors leaked%s\n", first_failure,
                   turn % 2 ? " on" : "", cause, live - blocks, count_descriptors() - descriptors,
                   is_wrong ? ", wrong result" : "");
        refusals += cause == AVGFS_NO_RESOURCES;
    }
    printf("%ld refusals\n", refusals);
    return 0;
}
