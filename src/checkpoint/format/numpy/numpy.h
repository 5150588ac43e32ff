/* NumPy's files: one array (.npy), or a zip of them (.npz). */
#pragma once

#include "checkpoint/format/format.h"

extern const Format npy_format, npz_format;

/* Appends all that comes before the data of a C-order array. descr is as "<f4". */
void npy_add_header(Text *text, const char *descr, const uint64_t *shape, unsigned rank);
