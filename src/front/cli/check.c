#include "core/base/disk.h"
#include "front/cli/cli.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* With FILE forgotten, the first of a shell's list of sources stands in its place. */
static Error *check_page_path(const char *path) {
    struct stat status;
    if (stat(path, &status) || !(S_ISDIR(status.st_mode) || status.st_size))
        return NULL;
    char start[sizeof CHECK_HTML_START] = "";
    AUTO(descriptor) int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0 && read(file, start, sizeof start - 1) > 0 && string_equal(start, CHECK_HTML_START))
        return NULL;
    return error_usage(
        "--html would replace %s, which is not a page that avgfs wrote\nName a new file: --html check.html", path);
}

static Error *write_page(const Invocation *invocation, const Check *check, const char *path) {
    Arena *arena = invocation->arena;
    Text page = {.arena = arena};
    check_add_html(check, &page);
    TRY(disk_make_folder(arena, path_folder(arena, path_absolute(arena, path))));
    TRY(disk_write(AT_FDCWD, path, page.data, page.length));
    cli_announce(invocation, "Wrote", path);
    return NULL;
}

static Error *print_report(const Invocation *invocation, const Check *check) {
    Text report = {.arena = invocation->arena};
    if (invocation->flags[FLAG_JSON]) {
        check_add_json(check, &report);
    } else {
        if (!invocation->flags[FLAG_QUIET])
            check_add_table(check, &report);
        check_add_findings(check, &report);
    }
    return cli_print(stdout, &report);
}

Error *command_check(Invocation *invocation) {
    const char *page = invocation->flags[FLAG_HTML];
    if (page)
        TRY(check_page_path(page));
    invocation->request.plan_only = true;
    AUTO(session) Session *session = NULL;
    TRY(session_open(&invocation->request, &session));
    AUTO(view) View *view = session_root(session);
    Progress progress = progress_new(invocation, "Checking");
    Check check;
    Error *error =
        check_run(invocation->arena, view, CHECK_EVERYTHING, &(CheckWatch){progress_show, &progress}, &check);
    progress_clear(&progress);
    TRY(error);
    invocation->status = !check.is_finite;
    TRY(print_report(invocation, &check));
    return page ? write_page(invocation, &check, page) : NULL;
}
