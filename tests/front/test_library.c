// The library as a guest in a C program.
#include "../support/unit.h"
#include "core/base/disk.h"

#include <avgfs.h>
#include <dirent.h>
#include <fenv.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// Large enough to be mapped, and to be shared among threads.
enum { ROWS = 1200, COLUMNS = 500, COUNT = ROWS * COLUMNS, SOURCES = 3 };

static char folder[] = "/tmp/avgfs-test-XXXXXX", paths[SOURCES][64];
static float expected[COUNT], result[COUNT];

static float element(size_t source, size_t index) {
    return (float)((index * 7 + source * source * 13) % 1009) / 997;
}

static void write_sources(void) {
    ck_assert(mkdtemp(folder));
    for (size_t source = 0; source < SOURCES; source++) {
        char header[128];
        uint64_t length = (uint64_t)snprintf(header, sizeof header,
                                             "{\"w\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[0,%zu]}}",
                                             ROWS, COLUMNS, sizeof result);
        for (size_t i = 0; i < COUNT; i++)
            result[i] = element(source, i);
        snprintf(paths[source], sizeof paths[source], "%s/step-%zu.safetensors", folder, source);
        FILE *file = fopen(paths[source], "wb");
        ck_assert(file && fwrite(&length, 8, 1, file) && fwrite(header, length, 1, file));
        ck_assert(fwrite(result, sizeof result, 1, file) && fclose(file) == 0);
    }
    for (size_t i = 0; i < COUNT; i++)
        expected[i] =
            (float)((0.3 * 0.3 * element(0, i) + 0.3 * element(1, i) + element(2, i)) / (0.3 * 0.3 + 0.3 + 1));
}

// 0 for success.
static int cause_of(avgfs_error *error) {
    int cause = error ? (int)avgfs_error_cause(error) : 0;
    avgfs_error_free(error);
    return cause;
}

static avgfs_view *open_view(void) {
    avgfs_view *view;
    const char *options[] = {"weights=ema:0.3", "threads=2", NULL};
    return cause_of(avgfs_open((const char *[]){folder, NULL}, options, &view)) ? NULL : view;
}

static int read_whole(const avgfs_view *view, const volatile int *stop) {
    memset(result, 0, sizeof result);
    return cause_of(avgfs_read(view, &(avgfs_request){.data = result, .size = sizeof result}, 1, stop));
}

static bool reads_right(const avgfs_view *view) {
    return view && !read_whole(view, NULL) && !memcmp((void *)result, (void *)expected, sizeof result);
}

static void finish(avgfs_view *view) {
    avgfs_close(view);
    disk_remove(folder);
}

START_TEST(the_rounding_mode_changes_no_bit_and_is_put_back) {
    write_sources();
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    avgfs_view *view = open_view();
    bool is_right = reads_right(view);
    int mode = fegetround(), flags = fetestexcept(FE_ALL_EXCEPT);
    ck_assert(is_right && mode == FE_UPWARD && flags == 0);
    finish(view);
}
END_TEST

START_TEST(every_request_is_checked_before_any_is_begun) {
    write_sources();
    avgfs_view *view = open_view();
    float box[6] = {0}, other[6];
    const uint64_t start[] = {5, 7}, extent[] = {2, 3};
    const avgfs_request good = {0, NULL, start, extent, box, sizeof box},
                        bad[] = {
                            {1, NULL, start, extent, other, sizeof other},
                            {0, "float31", start, extent, other, sizeof other},
                            {0, "int32", start, extent, other, sizeof other},
                            {0, "float64", start, extent, other, sizeof other},
                            {0, NULL, start, NULL, other, sizeof other},
                            {0, NULL, (uint64_t[]){ROWS - 1, 0}, extent, other, sizeof other},
                            {0, NULL, (uint64_t[]){UINT64_MAX, 0}, extent, other, sizeof other},
                            {0, NULL, start, extent, NULL, sizeof other},
                        };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        ck_assert_msg(cause_of(avgfs_read(view, (avgfs_request[]){good, bad[i]}, 2, NULL)) && !box[5], "request %zu",
                      i);
    ck_assert_int_eq(cause_of(avgfs_read(view, &good, 1, NULL)), 0);
    for (size_t i = 0; i < 6; i++)
        ck_assert(box[i] == expected[(5 + i / 3) * COLUMNS + 7 + i % 3]);
    size_t index;
    ck_assert_int_eq(cause_of(avgfs_find(view, "v", &index)), AVGFS_USAGE);
    ck_assert_int_eq(read_whole(view, &(int){1}), AVGFS_CANCELLED);
    finish(view);
}
END_TEST

static atomic_int hosts_faults;

static void hosts_handler(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    hosts_faults++;
    if (mmap(info->si_addr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
        abort();
}

static void install_hosts_handler(void) {
    ck_assert(!sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = hosts_handler, .sa_flags = SA_SIGINFO}, NULL));
}

START_TEST(a_truncated_source_is_an_error_whatever_the_host_does_with_signals) {
    write_sources();
    avgfs_view *view = open_view();
    ck_assert(reads_right(view));
    install_hosts_handler();
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    ck_assert(!truncate(paths[1], 4096));
    ck_assert_int_eq(read_whole(view, NULL), AVGFS_SOURCE_CHANGED);
    struct sigaction after;
    ck_assert(!sigaction(SIGBUS, NULL, &after) && !pthread_sigmask(SIG_BLOCK, NULL, &blocked));
    ck_assert(after.sa_sigaction == hosts_handler && sigismember(&blocked, SIGBUS) && !hosts_faults);
    finish(view);
}
END_TEST

START_TEST(the_hosts_own_fault_reaches_its_handler_during_a_call) {
    write_sources();
    avgfs_view *view = open_view();
    install_hosts_handler();
    int empty = memfd_create("empty", 0);
    float *beyond_the_end = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, empty, 0);
    avgfs_request request = {0, NULL, (uint64_t[]){1, 0}, (uint64_t[]){1, 1}, beyond_the_end, sizeof(float)};
    ck_assert_int_eq(cause_of(avgfs_read(view, &request, 1, NULL)), 0);
    ck_assert(hosts_faults == 1 && *beyond_the_end == expected[COLUMNS]);
    finish(view);
}
END_TEST

static atomic_bool is_done;

static void *keep_opening(void *unused) {
    while (!is_done)
        avgfs_close(open_view());
    return unused;
}

START_TEST(a_forked_child_is_refused_an_old_view_and_may_open_a_new_one) {
    write_sources();
    avgfs_view *view = open_view();
    pthread_t thread;
    // A sanitizer's own allocator is not safe to fork beside another thread.
    bool has_thread = !getenv("AVGFS_SANITIZED") && !pthread_create(&thread, NULL, keep_opening, NULL);
    for (int turn = 0; turn < 20; turn++) {
        pid_t child = fork();
        if (!child) {
            bool is_refused = read_whole(view, NULL) == AVGFS_USAGE;
            avgfs_close(view);
            _exit(!(is_refused && reads_right(open_view())));
        }
        int status;
        ck_assert(waitpid(child, &status, 0) == child && status == 0);
    }
    is_done = true;
    if (has_thread)
        pthread_join(thread, NULL);
    ck_assert(reads_right(view));
    finish(view);
}
END_TEST

static size_t count_entries(const char *path) {
    DIR *listing = opendir(path);
    size_t count = 0;
    while (listing && readdir(listing))
        count++;
    ck_assert(listing && !closedir(listing));
    return count;
}

static void open_and_close(int times) {
    for (int turn = 0; turn < times; turn++) {
        // Most have one source, since threads are started to open several.
        avgfs_view *view = turn % 100 ? NULL : open_view(), *other = NULL;
        if (cause_of(view ? avgfs_at(view, "@last:3", NULL, &other)
                          : avgfs_open((const char *[]){paths[0], NULL}, NULL, &view)))
            ck_abort();
        avgfs_close(view);
        if (other && !reads_right(other))
            ck_abort();
        avgfs_close(other);
    }
}

// Under the address sanitizer, that finds the leaks of memory.
START_TEST(ten_thousand_views_leak_nothing) {
    write_sources();
    size_t threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    open_and_close(200);
    size_t bytes = mallinfo2().uordblks;
    open_and_close(getenv("AVGFS_SANITIZED") ? 200 : 10000);
    // The allocator's caches count as used. The least leak would be 32 bytes each time.
    ck_assert_uint_lt(mallinfo2().uordblks, bytes + 100000);
    ck_assert_uint_eq(count_entries("/proc/self/fd"), descriptors);
    // A thread that has been joined may be listed for a moment longer.
    for (int wait = 0; wait < 1000 && count_entries("/proc/self/task") != threads; wait++)
        usleep(1000);
    ck_assert_uint_eq(count_entries("/proc/self/task"), threads);
    finish(NULL);
}
END_TEST

UNIT_MAIN(the_rounding_mode_changes_no_bit_and_is_put_back, every_request_is_checked_before_any_is_begun,
          a_truncated_source_is_an_error_whatever_the_host_does_with_signals,
          the_hosts_own_fault_reaches_its_handler_during_a_call,
          a_forked_child_is_refused_an_old_view_and_may_open_a_new_one, ten_thousand_views_leak_nothing)
