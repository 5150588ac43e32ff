/* Checkpoints that avgfs knows but does not read. Each function gives the refusal, with the way out, or NULL. */
#pragma once

#include "checkpoint/format/catalog.h"

/* For a file that no format recognises. */
MUST_USE Error *foreign_refuse_file(const Bytes *bytes, Reading *reading);
/* By names alone: for a folder in which nothing was found, or a path that does not exist. */
MUST_USE Error *foreign_refuse_path(const char *path, StoreRules rules);
/* For a file that was named alone, and proves to be one rank's part of a model. */
MUST_USE Error *foreign_refuse_lone_rank(const Catalog *catalog);
