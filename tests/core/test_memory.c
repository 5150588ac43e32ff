#include "../support/unit.h"
#include "core/base/disk.h"
#include "core/base/memory.h"

#include <fcntl.h>
#include <string.h>

typedef struct {
    Arena *arena;
    const char *top;
} Machine;

static void put(const Machine *machine, const char *name, const char *text) {
    const char *path = path_join(machine->arena, machine->top, name);
    ck_assert_ptr_null(disk_make_folder(machine->arena, path_folder(machine->arena, path)));
    ck_assert_ptr_null(disk_write(AT_FDCWD, path, text, strlen(text)));
}

static void machine_cleanup(const Machine *machine) {
    disk_remove(machine->top);
    arena_free(machine->arena);
}

static Machine machine_new(const char *groups, const char *root, const char *type_and_options) {
    Arena *arena = arena_new();
    Machine machine = {arena, mkdtemp(arena_string(arena, "/tmp/avgfs-memory-XXXXXX"))};
    put(&machine, "meminfo", "MemTotal:  90 kB\nMemFree:  1 kB\nMemAvailable:     50 kB\n");
    put(&machine, "self/cgroup", groups);
    put(&machine, "self/mountinfo",
        arena_format(arena, "1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 %s %s/groups rw shared:4 - %s\n", root,
                     machine.top, type_and_options));
    return machine;
}

static uint64_t room_of(const Machine *machine) {
    return memory_room(machine->arena, machine->top).bytes;
}

START_TEST(the_tightest_group_above_the_process_counts) {
    AUTO(machine) Machine machine = machine_new("0::/job/step:0/task\n", "/", "cgroup2 cgroup2 rw");
    put(&machine, "groups/job/step:0/task/memory.max", "max\n");
    ck_assert_uint_eq(room_of(&machine), 50 * KIB);
    put(&machine, "groups/job/memory.max", "9000\n");
    put(&machine, "groups/job/memory.current", "8000\n");
    put(&machine, "groups/job/memory.stat", "file 7000\nshmem 4000\ninactive_file 2000\nactive_file 1000\n");
    ck_assert_uint_eq(room_of(&machine), 4000);
    put(&machine, "groups/job/step:0/memory.high", "300\n");
    ck_assert_uint_eq(room_of(&machine), 300);
    put(&machine, "groups/job/step:0/memory.current", "301\n");
    ck_assert_uint_eq(room_of(&machine), 0);
}
END_TEST

START_TEST(a_container_sees_its_own_group_as_the_top) {
    AUTO(machine)
    Machine machine = machine_new("5:cpu:/x\n4:blkio,memory:/docker/1\n0::/\n", "/docker/1", "cgroup none rw,memory");
    put(&machine, "groups/memory.limit_in_bytes", "9223372036854771712\n");
    ck_assert_uint_eq(room_of(&machine), 50 * KIB);
    put(&machine, "groups/memory.limit_in_bytes", "9000\n");
    put(&machine, "groups/memory.usage_in_bytes", "8000\n");
    put(&machine, "groups/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
    ck_assert_uint_eq(room_of(&machine), 1500);
}
END_TEST

START_TEST(without_proc_nothing_is_known) {
    AUTO(arena) Arena *arena = arena_new();
    ck_assert_uint_eq(memory_room(arena, "/dev/null").bytes, UINT64_MAX);
}
END_TEST

UNIT_MAIN(the_tightest_group_above_the_process_counts, a_container_sees_its_own_group_as_the_top,
          without_proc_nothing_is_known)
