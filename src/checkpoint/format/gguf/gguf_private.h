/*  | "GGUF" | u32 version | u64 tensor count | u64 key count | keys | tensors | padding | data |
 *
 *     string   u64 length, bytes
 *     key      string, u32 type, value; an array is u32 type, u64 count, values
 *     tensor   string, u32 rank, u64 sizes with the fastest axis first, u32 type, u64 offset into the data
 *
 * The data of each tensor starts at the padded end of the one before. */
#pragma once

#include "checkpoint/format/gguf/gguf.h"

#define GGUF_MAGIC "GGUF"
#define KEY_ALIGNMENT "general.alignment"
#define KEY_PART "split.no"
#define KEY_PART_COUNT "split.count"
#define KEY_TENSOR_TOTAL "split.tensors.count"

enum { GGUF_VERSION = 3, USUAL_ALIGNMENT = 32, MAX_ALIGNMENT = 65536, MAX_PARTS = UINT16_MAX };

typedef enum {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    VALUE_TYPE_COUNT
} ValueType;

/* header.c. A place in a header, whose length shows only as it is read. Start with the first three fields. */
typedef struct {
    Arena *arena;
    const Bytes *bytes;
    Reading *reading;
    uint8_t *data;
    size_t capacity, loaded, at;
} Cursor;

MUST_USE Error *cursor_number(Cursor *cursor, unsigned width, uint64_t *number);
MUST_USE Error *cursor_name(Cursor *cursor, Arena *arena, const char **name);
MUST_USE Error *cursor_keys(Cursor *cursor, Arena *arena, uint64_t count, GgufFile *file);
MAKES_ERROR Error *gguf_truncated(const Bytes *bytes, uint64_t needed);

/* types.c. A quantised type cuts each row of a tensor into blocks. */
typedef struct {
    const char *name; /* of a quantised type */
    DType dtype;      /* of a plain one */
    unsigned block_elements, block_bytes;
    void (*decode)(const uint8_t *block, float *values); /* NULL where avgfs cannot */
} TensorType;

enum { TYPE_Q8_0 = 8, Q8_0_ELEMENTS = 32, Q8_0_BYTES = 34 };

/* NULL if it is unknown. */
const TensorType *gguf_type(uint64_t id);
/* False if GGUF has none. */
bool gguf_type_of_dtype(DType dtype, uint32_t *id);
MUST_USE Error *gguf_decoded(Arena *arena, const TensorType *type, const Tensor *blocks, const uint64_t *shape,
                             unsigned rank, const Tensor **values);

/* The origin of an entry. */
typedef struct {
    uint32_t type;
    unsigned rank;
    const uint64_t *shape; /* in C order */
    const Tensor *stored;  /* for a quantised type, its bytes */
} GgufTensor;

/* quantise.c */
DType gguf_choose_dtype(const char *name, const Tensor *tensor, DType own, DType wanted, bool quantises);
void gguf_note_encoding(Output *output, bool quantises);
bool gguf_may_narrow(const char *name, const uint64_t *shape, unsigned rank);
/* The bytes of a float32 mix as Q8_0. */
MUST_USE Error *gguf_quantised(Arena *arena, const Kernel *kernel, const Output *output, const Tensor **blocks);

/* writer.c */
MUST_USE Error *gguf_write_file(const WriteJob *job, VFile *out);
