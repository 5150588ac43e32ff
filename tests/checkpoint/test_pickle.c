#include "../support/unit.h"
#include "checkpoint/container/pickle/pickle.h"

#include <string.h>

#define LITERAL(string) string, sizeof(string) - 1

/* Python's pickle.dumps, at protocols 1, 2 and 4, of
 * {"n": -70000, "on": True, "rate": 0.5, "name": "é", "shape": (2, 3), "args": Namespace(tp=4), "twice": [l, l]} */
static const struct {
    const char *data;
    size_t size;
} samples[] = {
    {LITERAL("}q\000("
             "X\001\000\000\000nq\001J\220\356\376\377X\002\000\000\000onq\002I01\012X\004\000\000\000rateq\003G\077"
             "\340\000\000\000\000\000\000X\004\000\000\000nameq\004X\002\000\000\000\303\251q\005X\005\000\000\000shap"
             "eq\006(K\002K\003tq\007X\004\000\000\000argsq\010ccopy_reg\012_reconstructor\012q\011("
             "cargparse\012Namespace\012q\012c__builtin__\012object\012q\013Ntq\014Rq\015}"
             "q\016X\002\000\000\000tpq\017K\004sbX\005\000\000\000twiceq\020]q\021(]q\022h\022eu.")},
    {LITERAL("\200\002}q\000("
             "X\001\000\000\000nq\001J\220\356\376\377X\002\000\000\000onq\002\210X\004\000\000\000rateq\003G\077\340"
             "\000\000\000\000\000\000X\004\000\000\000nameq\004X\002\000\000\000\303\251q\005X\005\000\000\000shapeq"
             "\006K\002K\003\206q\007X\004\000\000\000argsq\010cargparse\nNamespace\nq\011)\201q\n}"
             "q\013X\002\000\000\000tpq\014K\004sbX\005\000\000\000twiceq\015]q\016(]q\017h\017eu.")},
    {LITERAL("\200\004\225|\000\000\000\000\000\000\000}\224("
             "\214\001n\224J\220\356\376\377\214\002on\224\210\214\004rate\224G\077\340\000\000\000\000\000\000\214\004"
             "name\224\214\002\303\251\224\214\005shape\224K\002K\003\206\224\214\004args\224\214\010argparse\224\214"
             "\011Namespace\224\223\224)\201\224}\224\214\002tp\224K\004sb\214\005twice\224]\224(]\224h\021eu.")},
};

static Error *try_read(Arena *arena, const char *data, size_t size, const Pickle **root) {
    Cache *cache = cache_new(MIB);
    Reading *reading = reading_new(cache);
    uint64_t offset = 0;
    Error *error = pickle_read(arena, bytes_memory(arena, "sample", data, size), reading, &offset, root);
    reading_free(reading);
    cache_free(cache);
    return error;
}

static const Pickle *must_read(Arena *arena, const char *data, size_t size) {
    const Pickle *root;
    Error *error = try_read(arena, data, size, &root);
    ck_assert_msg(!error, "%s", error ? error_message(error) : "");
    return root;
}

static const Pickle *rewrite(Arena *arena, const Pickle *root, PickleHook hook, void *context) {
    Text text = {.arena = arena};
    ck_assert_ptr_null(pickle_write(root, hook, context, &text));
    return must_read(arena, text.data, text.length);
}

static int64_t int_of(const Pickle *node) {
    int64_t value = 0;
    ck_assert(pickle_to_int(node, &value));
    return value;
}

static void check_sample(const Pickle *root) {
    double rate;
    uint64_t shape[MAX_RANK];
    unsigned rank;
    ck_assert_uint_eq(pickle_dict_length(root), 7);
    ck_assert_int_eq(int_of(pickle_get(root, "n")), -70000);
    ck_assert(pickle_is(pickle_get(root, "on"), PICKLE_BOOL) && pickle_is_true(pickle_get(root, "on")));
    ck_assert(pickle_to_double(pickle_get(root, "rate"), &rate) && rate == 0.5);
    ck_assert_str_eq(pickle_string(pickle_get(root, "name")), "é");
    ck_assert(pickle_to_shape(pickle_get(root, "shape"), shape, &rank) && rank == 2 && shape[1] == 3);
    ck_assert_int_eq(int_of(pickle_get(pickle_get(root, "args"), "tp")), 4);
    const Pickle *twice = pickle_get(root, "twice");
    ck_assert(pickle_is(pickle_at(twice, 0), PICKLE_LIST) && pickle_at(twice, 0) == pickle_at(twice, 1));
    ck_assert_ptr_null(pickle_get(pickle_get(root, "absent"), "deeper"));
}

START_TEST(every_binary_protocol_reads_and_survives_writing) {
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        const Pickle *root = must_read(arena, samples[i].data, samples[i].size);
        check_sample(root);
        check_sample(rewrite(arena, root, NULL, NULL));
    }
}
END_TEST

START_TEST(integers_survive_at_every_width) {
    AUTO(arena) Arena *arena = arena_new();
    for (unsigned bit = 0; bit < 63; bit++) {
        int64_t power = (int64_t)1 << bit, values[] = {power - 1, power, -power, -power - 1};
        for (size_t i = 0; i < COUNT_OF(values); i++)
            ck_assert_int_eq(int_of(rewrite(arena, pickle_new_int(arena, values[i]), NULL, NULL)), values[i]);
    }
}
END_TEST

START_TEST(python_2_strings_and_ordered_dicts) {
    AUTO(arena) Arena *arena = arena_new();
    const Pickle *root =
        must_read(arena, LITERAL("\200\002ccollections\nOrderedDict\n]](U\003a\nAI5000000000\nea\205R."));
    ck_assert_int_eq(int_of(pickle_get(root, "a\nA")), 5000000000);
    ck_assert_int_eq(int_of(pickle_get(rewrite(arena, root, NULL, NULL), "a\nA")), 5000000000);
}
END_TEST

static Error *edit_sample(void *replacement, const Pickle *parent, const Pickle *key, const Pickle **node) {
    (void)parent;
    if (string_equal(pickle_string(key), "rate"))
        *node = NULL;
    if (string_equal(pickle_string(key), "tp"))
        *node = replacement;
    return NULL;
}

START_TEST(hooks_and_copies_leave_the_graph_alone) {
    AUTO(arena) Arena *arena = arena_new();
    const Pickle *root = must_read(arena, samples[1].data, samples[1].size);
    const Pickle *edited = rewrite(arena, root, edit_sample, pickle_new_int(arena, 8));
    ck_assert_uint_eq(pickle_dict_length(edited), 6);
    ck_assert_int_eq(int_of(pickle_get(pickle_get(edited, "args"), "tp")), 8);

    Pickle *args = pickle_copy(arena, pickle_get(root, "args"));
    pickle_set(arena, args, "tp", pickle_new_int(arena, 1));
    for (int i = 0; i < 1000; i++)
        pickle_set(arena, args, arena_format(arena, "key%d", i), pickle_new_int(arena, i));
    edited = rewrite(arena, args, NULL, NULL);
    ck_assert(pickle_is_object(edited, "argparse", "Namespace"));
    ck_assert_uint_eq(pickle_dict_length(edited), 1001);
    ck_assert_int_eq(int_of(pickle_get(edited, "tp")) + int_of(pickle_get(edited, "key999")), 1000);
    check_sample(root);
}
END_TEST

START_TEST(a_cycle_through_a_tuple_survives) {
    AUTO(arena) Arena *arena = arena_new();
    Pickle *list = pickle_new(arena, PICKLE_LIST), *tuple = PICKLE_TUPLE_OF(arena, list);
    pickle_append(arena, list, tuple);
    const Pickle *root = rewrite(arena, tuple, NULL, NULL);
    ck_assert(pickle_is(root, PICKLE_TUPLE) && pickle_at(pickle_at(root, 0), 0) == root);
}
END_TEST

START_TEST(every_truncation_is_refused) {
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        for (size_t size = 0; size < samples[i].size; size++) {
            const Pickle *root;
            AUTO(error) Error *error = try_read(arena, samples[i].data, size, &root);
            ck_assert(error && strstr(error_message(error), "truncated"));
        }
    }
}
END_TEST

/* Whatever is accepted must also be written, as something that is accepted. */
START_TEST(any_one_wrong_byte_is_refused_or_survives) {
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        for (size_t change = 0; change < samples[i].size * 256; change += 3) {
            AUTO(arena) Arena *arena = arena_new();
            char *data = arena_copy(arena, samples[i].data, samples[i].size);
            data[change / 256] = (char)change;
            const Pickle *root;
            AUTO(error) Error *error = try_read(arena, data, samples[i].size, &root);
            if (!error)
                rewrite(arena, root, NULL, NULL);
        }
    }
}
END_TEST

UNIT_MAIN(every_binary_protocol_reads_and_survives_writing, integers_survive_at_every_width,
          python_2_strings_and_ordered_dicts, hooks_and_copies_leave_the_graph_alone, a_cycle_through_a_tuple_survives,
          every_truncation_is_refused, any_one_wrong_byte_is_refused_or_survives)
