#include "front/cli/cli.h"
#include "front/fuse/status.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <unistd.h>

typedef struct {
    Invocation invocation;
    char **words;
} Program;

/* Each source file stays open, so that it survives being deleted. */
static struct rlimit raise_descriptor_limit(void) {
    struct rlimit limit = {0};
    if (!getrlimit(RLIMIT_NOFILE, &limit))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return limit;
}

/* A source opened as descriptor 0, 1 or 2 would be replaced when the daemon lets go of the terminal. */
static void fill_standard_descriptors(void) {
    int null;
    do
        null = open("/dev/null", O_RDWR);
    while (null >= 0 && null <= STDERR_FILENO);
    if (null >= 0)
        close(null);
}

/* Left alone, glibc keeps a heap for each thread and stops returning large blocks, and memory outgrows the budget. */
static void bound_allocator(void) {
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);
    /* Above the codecs' own temporary buffers, which would otherwise be mapped afresh for each chunk. */
    mallopt(M_MMAP_THRESHOLD, 4 * MIB);
    mallopt(M_TRIM_THRESHOLD, 16 * MIB);
#endif
}

static void return_free_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

static void print_logged(const char *message) {
    fprintf(stderr, "avgfs: %s", message);
}

static Error *run(void *context) {
    Program *program = context;
    Invocation *invocation = &program->invocation;
    invocation->arena = arena_new();
    Error *error = cli_parse(invocation, program->words);
    if (error)
        return error_hint(error, "For the usage: avgfs --help");
    invocation->request.on_log = print_logged;
    invocation->request.on_views_dropped = return_free_memory;
    if (invocation->flags[FLAG_HELP])
        return command_help(invocation);
    if (invocation->flags[FLAG_VERSION])
        return command_version(invocation);
    if (invocation->flags[FLAG_LIST_OPTIONS])
        return command_list_options(invocation);
    return command_info(invocation->command)->run(invocation);
}

int main(int count, char **words) {
    Program program = {.invocation.descriptor_limit = raise_descriptor_limit(), .words = words};
    fill_standard_descriptors();
    bound_allocator();
    /* If it were ignored, no child's status could be had. */
    signal(SIGCHLD, SIG_DFL);
    AUTO(error) Error *error = count ? arena_guard(run, &program) : error_usage("no arguments");
    if (error)
        fprintf(stderr, "avgfs: %s\n", error_message(error));
    arena_free(program.invocation.arena);
    return error ? exit_status(error) : program.invocation.status;
}
