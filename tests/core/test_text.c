/* Names, paths, messages and JSON as text. */
#include "../support/unit.h"
#include "checkpoint/format/catalog.h"
#include "checkpoint/naming/files.h"
#include "core/io/json.h"

#include <math.h>
#include <string.h>

static Span span(const char *text) {
    return (Span){text, strlen(text)};
}

START_TEST(steps_are_read_from_names) {
    static const struct {
        const char *name;
        int64_t step, trailing;
    } cases[] = {
        {"checkpoint-500", 500, 500},
        {"epoch=3-step=500-v1.ckpt", 500, NO_STEP},
        {"global_step500", 500, 500},
        {"iter_0000500", 500, 500},
        {"last_gs-500.pt", 500, 500},
        {"epoch-5", 5, 5},
        {"checkpoint_3_500.pt", 500, 500},
        {"model_500.pth.tar", NO_STEP, 500},
        {"9f3c00aa9f3c00aa9f3c00aa9f3c00aaffff0099", NO_STEP, NO_STEP},
        {"logs-7", NO_STEP, 7},
        {"checkpoint-0.53.pt", NO_STEP, NO_STEP},
        {"step-99999999999999999999", NO_STEP, NO_STEP},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ck_assert_msg(name_step(cases[i].name) == cases[i].step, "%s", cases[i].name);
        ck_assert_msg(name_trailing_number(cases[i].name) == cases[i].trailing, "%s", cases[i].name);
    }
}
END_TEST

START_TEST(natural_order_is_total) {
    static const char *const sorted[] = {"", "a", "a-", "a002", "a02", "a2", "a2b", "a10", "a99999999999999999999",
                                         "b"};
    for (size_t i = 0; i < COUNT_OF(sorted); i++) {
        for (size_t j = 0; j < COUNT_OF(sorted); j++) {
            int order = string_compare_natural(sorted[i], sorted[j]);
            ck_assert_msg((order > 0) - (order < 0) == (i > j) - (i < j), "%s %s", sorted[i], sorted[j]);
        }
    }
}
END_TEST

START_TEST(inner_paths_cannot_leave) {
    static const char *const unsafe[] = {"", "/a", "..", "a/../b", "a//b", "a/", "./a", "a/.."};
    for (size_t i = 0; i < COUNT_OF(unsafe); i++) {
        AUTO(error) Error *error = path_check_inner(unsafe[i]);
        ck_assert_msg(error != NULL, "%s", unsafe[i]);
    }
    ck_assert_ptr_null(path_check_inner("a/..b/.../.c"));
}
END_TEST

START_TEST(only_a_message_s_own_newlines_stay) {
    AUTO(error) Error *error = error_hint(error_new("\"%s\"\nnext", "a\n\x1b[2J\xff\xc2\x9b\xc3\xa9"), "%s", "\r");
    ck_assert_str_eq(error_message(error), "\"a\\x0a\\x1b[2J\\xff\\xc2\\x9b\xc3\xa9\"\nnext\n\\x0d");
}
END_TEST

START_TEST(python_s_json_is_read) {
    AUTO(arena) Arena *arena = arena_new();
    const cJSON *root;
    ck_assert_ptr_null(
        json_parse(arena, span("{\"a\": NaN, \"b\": -Infinity, \"c\": \"NaN \\ud800\\ud83d\\ude00\"}"), &root));
    ck_assert(cJSON_IsNull(json_get(root, "a")));
    ck_assert(json_get(root, "b")->valuedouble == -INFINITY);
    ck_assert_str_eq(json_get_string(root, "c"), "NaN \xef\xbf\xbd\xf0\x9f\x98\x80");
    AUTO(error) Error *error = json_parse(arena, span("[1]\n x"), &root);
    ck_assert_str_eq(error_message(error), "not UTF-8 JSON at line 2, column 2");
}
END_TEST

START_TEST(an_edit_keeps_every_other_byte) {
    AUTO(arena) Arena *arena = arena_new();
    Span edited;
    ck_assert_ptr_null(
        json_set_member(arena, span("{\"x\": {\"a\": \"}\\\"\"}, \"a\" :1.0 ,\"y\":1e999}\n"), "a", "2", &edited));
    ck_assert_str_eq(edited.start, "{\"x\": {\"a\": \"}\\\"\"}, \"a\" :2 ,\"y\":1e999}\n");
    ck_assert_ptr_null(json_set_member(arena, span("{}"), "a", "2", &edited));
    ck_assert_ptr_null(json_set_member(arena, edited, "b", "3", &edited));
    ck_assert_str_eq(edited.start, "{\n  \"a\": 2,\n  \"b\": 3}");
    ck_assert_ptr_null(json_set_member(arena, span("\xef\xbb\xbf\r\n{\"a\":1}"), "a", "2", &edited));
    ck_assert_str_eq(edited.start, "\xef\xbb\xbf\r\n{\"a\":2}");
    AUTO(error) Error *error = json_set_member(arena, span("// mine\n{}"), "a", "2", &edited);
    ck_assert_str_eq(error_message(error), "not UTF-8 JSON at line 1, column 1");
}
END_TEST

static Error *ask_too_much(void *arena) {
    arena_array(arena, SIZE_MAX / 2, 4);
    return NULL;
}

START_TEST(a_guard_turns_exhaustion_into_an_error) {
    AUTO(arena) Arena *arena = arena_new();
    ck_assert_ptr_eq(arena_guard(ask_too_much, arena), error_no_memory());
}
END_TEST

UNIT_MAIN(steps_are_read_from_names, natural_order_is_total, inner_paths_cannot_leave,
          only_a_message_s_own_newlines_stay, python_s_json_is_read, an_edit_keeps_every_other_byte,
          a_guard_turns_exhaustion_into_an_error)
