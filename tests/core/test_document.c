#include "../support/unit.h"
#include "core/io/document.h"

#include <math.h>
#include <string.h>

static const Document *parse(Arena *arena, const char *text) {
    const Document *root = NULL;
    Error *error = document_parse_yaml(arena, (Span){text, strlen(text)}, &root);
    ck_assert_msg(!error, "%s", error ? error_message(error) : "");
    return root;
}

static void check_refused(const char *text, const char *words) {
    AUTO(arena) Arena *arena = arena_new();
    const Document *root;
    AUTO(error) Error *error = document_parse_yaml(arena, (Span){text, strlen(text)}, &root);
    ck_assert_msg(error && strstr(error_message(error), words), "%s", error ? error_message(error) : "accepted");
}

START_TEST(plain_scalars_are_typed_and_keep_their_text) {
    static const struct {
        const char *text;
        DocumentKind kind;
        double number;
    } rows[] = {{"1e-3", DOCUMENT_NUMBER, 1e-3},       {"16_000", DOCUMENT_NUMBER, 16000},
                {"010", DOCUMENT_NUMBER, 8},           {"0x10", DOCUMENT_NUMBER, 16},
                {"-.inf", DOCUMENT_NUMBER, -INFINITY}, {"yes", DOCUMENT_BOOL, 1},
                {"False", DOCUMENT_BOOL, 0},           {"~", DOCUMENT_NULL, 0},
                {"nan", DOCUMENT_STRING, 0},           {".", DOCUMENT_STRING, 0},
                {"1.2.3", DOCUMENT_STRING, 0}};
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        const Document *scalar = parse(arena, rows[i].text);
        ck_assert_msg(scalar->kind == rows[i].kind, "%s", rows[i].text);
        ck_assert(scalar->kind == DOCUMENT_STRING || scalar->number == rows[i].number);
        ck_assert_str_eq(document_text(arena, scalar), rows[i].text);
        ck_assert(document_is(parse(arena, arena_format(arena, "'%s'", rows[i].text)), DOCUMENT_STRING));
    }
    ck_assert(document_is(parse(arena, "!!str 1"), DOCUMENT_STRING));
    ck_assert(document_is(parse(arena, "# nothing\n"), DOCUMENT_NULL));
}
END_TEST

START_TEST(lines_survive_a_mark_and_windows_line_ends) {
    AUTO(arena) Arena *arena = arena_new();
    const Document *root = parse(arena, "\xef\xbb\xbf# c\r\na: 1\r\n\r\nb: !!python/tuple\r\n  - x\r\n  - y\r\n");
    ck_assert_uint_eq(root->members.items[1].line, 4);
    const Document *last = document_get(root, "b")->members.items[1].value;
    ck_assert_uint_eq(last->line, 6);
    ck_assert_str_eq(last->text, "y");
}
END_TEST

START_TEST(own_keys_win_over_merged_ones) {
    AUTO(arena) Arena *arena = arena_new();
    const Document *root = parse(arena, "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, x: 3, <<: [*a, *b]}\nd: *a");
    const Document *merged = document_get(root, "c");
    ck_assert_uint_eq(merged->members.count, 3);
    ck_assert_str_eq(document_get(merged, "x")->text, "3");
    ck_assert_str_eq(document_get(merged, "y")->text, "1");
    ck_assert_str_eq(document_get(merged, "z")->text, "2");
    ck_assert_ptr_eq(document_get(root, "d"), document_get(root, "a"));
}
END_TEST

START_TEST(mistakes_are_refused_with_their_place) {
    check_refused("a: 1\nb: c: d\n", "line 2, column 5");
    check_refused("a: &a [*a]", "line 1, column 8");
    check_refused("a: 1\n---\nb: 2\n", "second document");
    check_refused("[a]: 1", "a key is a list");
    check_refused("<<: 1", "only maps");
    check_refused("a: caf\xe9\n", "at byte");
}
END_TEST

START_TEST(aliases_and_nesting_are_bounded) {
    AUTO(arena) Arena *arena = arena_new();
    Text doubling = {.arena = arena}, deep = {.arena = arena}, chain = {.arena = arena};
    text_add(&doubling, "- &a x\n");
    text_add(&chain, "- &a x\n");
    for (int i = 0; i <= MAX_NESTING; i++) {
        text_add(&doubling, "- &a [*a, *a]\n");
        text_add(&chain, "- &a [*a]\n");
        text_add(&deep, "[[");
    }
    check_refused(doubling.data, "4,000,000");
    check_refused(deep.data, "1,000");
    check_refused(chain.data, "1,000");
}
END_TEST

UNIT_MAIN(plain_scalars_are_typed_and_keep_their_text, lines_survive_a_mark_and_windows_line_ends,
          own_keys_win_over_merged_ones, mistakes_are_refused_with_their_place, aliases_and_nesting_are_bounded)
