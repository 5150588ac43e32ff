/* How trainers spell steps and metrics, in names and in saved state. A new convention is a new row in steps.c
 * or numbers.c. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NO_STEP (-1)

/* "checkpoint-500", "step=500", "iter_0000500", else "epoch-5". NO_STEP without one. */
int64_t name_step(const char *name);
/* The number that ends a name, before any checkpoint extension. NO_STEP without one. */
int64_t name_trailing_number(const char *name);
/* Whether name is pattern, in which each "#" stands for up to nine digits. Those go to numbers, unless it is NULL. */
bool name_has_numbers(const char *name, const char *pattern, uint64_t *numbers);
/* "val_loss=0.31", "val_loss_0.31" or "val_loss-0.31". "loss" is not found in "val_loss". NaN without it, and
 * where the name is ambiguous. */
double name_metric(const char *name, const char *metric);

/* The keys under which a checkpoint records its step, the most telling first. NULL past the end. */
const char *step_key_at(size_t index);
bool key_is_step(const char *key);

/* A count of updates by which the checkpoints of one run are compared, even where it is not their step. */
typedef struct {
    const char *path;  /* dotted */
    const char *needs; /* a key that must lie beside it, or NULL */
} ProgressKey;
/* The most telling first. NULL past the end. */
const ProgressKey *progress_key_at(size_t index);
/* The same in the metadata of a safetensors file, as kohya's scripts write it. */
#define PROGRESS_METADATA "ss_steps"
