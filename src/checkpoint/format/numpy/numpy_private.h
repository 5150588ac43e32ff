#pragma once

#include "checkpoint/format/numpy/numpy.h"

#define NPY_MAGIC "\x93NUMPY"
enum { NPY_PREAMBLE_BYTES = 12, MAX_NPY_HEADER_BYTES = 65536 };

typedef struct {
    DType dtype;  /* DTYPE_NONE for text, records, dates and the like */
    bool is_text; /* of either width */
    bool is_big_endian, is_fortran;
    unsigned rank;
    uint64_t shape[MAX_RANK];
} NpyHeader;

/* header.c. The preamble is padded with zeros if the file is shorter. *length is where the data starts. */
MUST_USE Error *npy_header_length(const uint8_t *preamble, uint64_t file_size, size_t *length);
/* text is the first length bytes of the file, and a NUL. Refuses an array of objects. */
MUST_USE Error *npy_parse_header(const char *text, size_t length, NpyHeader *header);

/* npy.c. Fills in the entry's tensor, or says that it is opaque. */
MUST_USE Error *npy_describe(Arena *arena, const NpyHeader *header, const Bytes *bytes, uint64_t data_offset,
                             Entry *entry);
/* A whole .npy file, into an empty one. */
MUST_USE Error *npy_write_output(const Output *output, VFile *out);
MUST_USE Error *npy_refuse_shards(const WriteJob *job);
