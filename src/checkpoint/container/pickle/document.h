#pragma once

#include "checkpoint/container/pickle/pickle.h"
#include "core/io/document.h"

/* The plain values of a graph, with objects as maps of their attributes. Tensors, arrays, sets, references back to a
 * parent and whatever passes a document's limits are left out. It points into the graph, and may be NULL. */
const Document *pickle_to_document(Arena *arena, const Pickle *root);
