// What every Check program shares. A test file ends with UNIT_MAIN(first_test, second_test, ...).
#ifndef AVGFS_TESTS_UNIT_H
#define AVGFS_TESTS_UNIT_H

#include <check.h>
#include <stdlib.h>

enum { UNIT_TIMEOUT_SECONDS = 60 };

static inline int unit_run(const char *name, const TTest *const *tests, size_t count) {
    TCase *group = tcase_create("all");
    tcase_set_timeout(group, UNIT_TIMEOUT_SECONDS);
    for (size_t i = 0; i < count; i++)
        tcase_add_test(group, tests[i]);
    Suite *suite = suite_create(name);
    suite_add_tcase(suite, group);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

#define UNIT_MAIN(...)                                                    \
    int main(void) {                                                      \
        const TTest *tests[] = {__VA_ARGS__};                             \
        return unit_run(__FILE__, tests, sizeof tests / sizeof(TTest *)); \
    }

#endif
