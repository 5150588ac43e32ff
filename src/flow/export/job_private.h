/* One call of export_run: the hidden folders that it works in, beside DEST, and how it publishes the result. */
#pragma once

#include "flow/export/export.h"

#define OWN_PREFIX "tmp-"
#define PARTS_PREFIX "parts-"

/* A folder of this process alone. Its lock, where the filesystem has locks, tells that the process lives. */
typedef struct {
    const char *path; /* NULL until it is made */
    int folder, lock;
} Staging;

/* It lists all that must be undone, since running out of memory skips the cleanups of the functions at work. */
typedef struct {
    Arena *arena;
    const Export *export;
    ExportResult *result;
    Manifest manifest;
    const char *recipe; /* its text, once the sources are sampled */
    Staging own, turn;
    const char *held_turn;             /* where turn lies while this job publishes */
    const char *shared, *running_mark; /* the folder of all parts, and the file in it that says this one is at work */
    Strings made_folders;              /* on the way to DEST, deepest first */
} Job;

/* ".DEST.avgfs-SUFFIX" */
char *staging_path(const Job *job, const char *suffix);
Strings staging_find(const Job *job, const char *prefix);
/* Makes job->own unless it is there, and removes the stagings of exports that were killed. */
MUST_USE Error *staging_create(Job *job);
/* Waits until no other export publishes to the same DEST. */
MUST_USE Error *staging_take_turn(Job *job);
/* Allocates nothing. */
void staging_remove_all(Job *job);

/* UINT64_MAX where the filesystem does not say. */
uint64_t room_free_bytes(const char *folder);
/* Refuses an export that cannot fit. staging, or NULL, is a folder that holds some of it already. */
MUST_USE Error *room_check(Job *job, const char *staging);
MUST_USE Error *parts_write(Job *job);
/* After a failure: removes the folder of all parts unless another has work in it. Allocates nothing. */
void parts_withdraw(Job *job);
