/* What writers build: a tree of virtual files, each a list of extents. Nothing given to it is copied but paths and
 * vfile_add_literal's data, so the rest must live in the tree's arena or in a catalog. */
#pragma once

#include "core/base/text.h"
#include "core/tensor/mix.h"

#include <limits.h>

typedef struct {
    uint64_t start, length;
    /* One of: literal bytes, a range of a byte source, or a box of a mix. */
    const uint8_t *literal;
    const Bytes *bytes;
    uint64_t offset;
    const Mix *mix;
    const Box *box;
} Extent;

/* A CRC-32 that an export writes little-endian at both places. A mount shows 0, unless the file shows_checksums. */
typedef struct {
    uint64_t start, length;
    uint64_t places[2];
} LateChecksum;

/* Start with {.arena = arena}. A size past MAX_FILE_BYTES sticks there, and the tree refuses the file. */
typedef struct {
    Arena *arena;
    uint64_t size;
    VEC(Extent) extents;
    VEC(LateChecksum) checksums; /* in order of start, and disjoint */
    bool shows_checksums;        /* its loader verifies them. Each kind of place ascends too */
} VFile;

void vfile_add_literal(VFile *file, const void *data, size_t length);
/* A literal that is not copied. */
void vfile_add_shared(VFile *file, const void *data, size_t length);
void vfile_add_copy(VFile *file, const Bytes *bytes, uint64_t offset, uint64_t length);
/* box is NULL for the whole tensor. */
void vfile_add_mix(VFile *file, const Mix *mix, const Box *box);
/* Another file's extents and checksums, as a member of this one. */
void vfile_add_file(VFile *file, const VFile *member);

/* The contents of a folder, too many to list in memory. Nodes are numbered from 1 to node_count, and 0 is the folder
 * itself. Thread-safe; only file may allocate, a little. */
typedef struct Computed Computed;
struct Computed {
    uint64_t node_count;
    bool (*is_folder)(const Computed *self, uint64_t node);
    uint64_t (*parent)(const Computed *self, uint64_t node);
    /* False past the last child. */
    bool (*child)(const Computed *self, uint64_t folder, uint64_t index, char name[NAME_MAX + 1], uint64_t *node);
    bool (*lookup)(const Computed *self, uint64_t folder, const char *name, uint64_t *node);
    /* file is empty, and has a small arena that lives for one operation. */
    void (*file)(const Computed *self, uint64_t node, VFile *file);
};

typedef struct Tree Tree;

Tree *tree_new(Arena *arena);
/* These make the folders on the way, and refuse a path that is taken, unsafe or too long. */
MUST_USE Error *tree_add_file(Tree *tree, const char *path, const VFile *file);
MUST_USE Error *tree_add_text(Tree *tree, const char *path, const char *text, size_t length);
MUST_USE Error *tree_add_copy(Tree *tree, const char *path, const Bytes *bytes);
/* A file whose extents are made at its first use. planned has its size and checksums, and room for every extent: fill
 * gets an empty file with that room and no arena. */
typedef void (*FileFiller)(const void *context, VFile *file);
MUST_USE Error *tree_add_deferred(Tree *tree, const char *path, const VFile *planned, FileFiller fill,
                                  const void *context);
/* A new folder with a symbolic link to each item at the top, but for one. */
MUST_USE Error *tree_add_links(Tree *tree, const char *folder, const char *except);
/* The folder may hold ordinary files too. */
MUST_USE Error *tree_add_computed(Tree *tree, const char *folder, const Computed *computed);
bool tree_has(const Tree *tree, const char *path);

/* Visits everything listed, computed files too, a folder before its contents. file is NULL for a folder. Its extents
 * live in arena. */
typedef Error *(*TreeVisitor)(void *context, const char *path, const VFile *file);
MUST_USE Error *tree_walk(const Tree *tree, Arena *arena, TreeVisitor visit, void *context);
