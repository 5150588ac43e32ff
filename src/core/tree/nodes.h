/* Walking a tree by node number. Ordinary nodes count up from the root; computed folders take ranges above them. */
#pragma once

#include "core/tree/tree.h"

/* Below 2^NODE_BITS, so that a view's id and a node make an inode number. */
typedef uint64_t Node;
#define NODE_BITS 40
#define ROOT_NODE 0

/* Leaves a folder out of its parent's listing. */
void tree_unlist(Tree *tree, const char *path);
/* The node of an ordinary path that is in the tree. */
Node tree_node(const Tree *tree, const char *path);
uint64_t tree_size(const Tree *tree);
/* Gives an empty tree what another lists, which has no computed folder. The files stay in the other's arena. */
void tree_copy_listed(Tree *tree, const Tree *from);

bool tree_holds(const Tree *tree, Node node);
/* Whether it is a computed folder, or lies in one. */
bool tree_is_computed(const Tree *tree, Node node);
bool tree_is_folder(const Tree *tree, Node node);
/* The target of a symbolic link, or NULL. */
const char *tree_link(const Tree *tree, Node node);
Node tree_parent(const Tree *tree, Node node);
bool tree_lookup(const Tree *tree, Node folder, const char *name, Node *node);
bool tree_child(const Tree *tree, Node folder, uint64_t index, char name[NAME_MAX + 1], Node *node);
/* A computed file is built in the arena. */
const VFile *tree_file(const Tree *tree, Node node, Arena *arena);

/* Room for a computed file without touching the heap. */
#define FILE_ARENA(name)                            \
    _Alignas(max_align_t) char name##_buffer[8192]; \
    AUTO(arena) Arena *name = arena_in(name##_buffer, sizeof name##_buffer)
