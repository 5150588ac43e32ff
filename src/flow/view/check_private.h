/* The steps of a check: list the subjects, measure them, and judge the sources. */
#pragma once

#include "flow/view/check.h"

/* A tensor to compare. Tied ones are listed once, and one with first_rows once for each band of rows. */
typedef struct {
    const char *id;
    const Mix *mix;
    const uint16_t *term_sources; /* places in the recipe */
    uint64_t first, end;          /* elements */
    CheckedLayer *layer;
    CheckedTensor result;
} Subject;

typedef struct {
    Arena *arena;
    Engine *engine;
    Check *check;
    VEC(Subject) subjects;
    size_t *source_at; /* for each place in the recipe, its place in the check */
} Survey;

static inline double *check_distance_slot(const Check *check, size_t earlier, size_t later) {
    return &check->distances[earlier * check->reach + (later - earlier - 1)];
}

/* Leaves each norm and distance in the check squared. */
MUST_USE Error *check_measure(Survey *survey, const CheckWatch *watch);
void check_judge(Arena *arena, Check *check);
/* Among the sources that are still thought sound. */
void check_find_strangers(Arena *arena, Check *check);

#define FIND(arena, check, verdict, ...) \
    VEC_PUSH(arena, &(check)->findings, (Finding){verdict, arena_format(arena, __VA_ARGS__)})

const char *verdict_name(Verdict verdict);
/* 0 where the part is 0, even of nothing. */
static inline double share_of(double part, double whole) {
    return part == 0 ? 0 : part / whole;
}
/* "3.2%", or "-" for NaN. */
const char *check_percent(Arena *arena, double share);
/* Of those that are not NaN; NaN if none. Sorts them, with NaN last. */
double median_of(double *values, size_t count);
