/* A pickle may hold millions of small objects, each ten times its size as a graph. A folded one is only its place in
 * the input, and is read again whenever it is wanted. That is sound if nothing outside the object refers into it, which
 * a first pass over the opcodes tells. */
#include "checkpoint/container/pickle/machine.h"
#include "checkpoint/container/pickle/opcodes.h"

#include <string.h>

#define MAX_FOLD_BYTES (64 * KIB)
/* Trials that fail are work done twice, so there may be few more of them than of those that succeed. */
enum { MAX_FOLD_OPCODES = 1024, SPARE_TRIALS = 4096, RECALLED_BYTES = 96 };

struct PickleFolds {
    Machine machine; /* that reads one object */
    Map recalled;
    Arena *brief; /* for the last object that was unfolded without an arena */
    _Alignas(max_align_t) char buffer[8 * KIB];
};

static void free_brief(void *folds) {
    arena_free(((PickleFolds *)folds)->brief);
}

static void use_arena(PickleFolds *folds, Arena *arena) {
    if (!arena) {
        arena_free(folds->brief);
        arena = folds->brief = arena_in(folds->buffer, sizeof folds->buffer);
    }
    folds->machine.arena = folds->machine.input.arena = arena;
}

static bool takes_no_input(uint8_t opcode) {
    static const uint8_t opcodes[] = {
        OP_MARK,    OP_POP,       OP_POP_MARK,   OP_DUP,        OP_EMPTY_TUPLE, OP_TUPLE,        OP_TUPLE1,
        OP_TUPLE2,  OP_TUPLE3,    OP_EMPTY_LIST, OP_EMPTY_DICT, OP_EMPTY_SET,   OP_FROZENSET,    OP_APPEND,
        OP_APPENDS, OP_SETITEM,   OP_SETITEMS,   OP_ADDITEMS,   OP_BINPERSID,   OP_STACK_GLOBAL, OP_REDUCE,
        OP_NEWOBJ,  OP_NEWOBJ_EX, OP_OBJ,        OP_BUILD,      OP_MEMOIZE};
    return memchr(opcodes, opcode, sizeof opcodes);
}

static bool is_recall(uint8_t opcode) {
    return opcode == OP_BINGET || opcode == OP_LONG_BINGET;
}

/* The width of the number that follows the opcode, if it makes no value. */
static unsigned count_width(uint8_t opcode) {
    if (opcode == OP_PROTO || opcode == OP_BINPUT || opcode == OP_BINGET)
        return 1;
    return opcode == OP_LONG_BINPUT || opcode == OP_LONG_BINGET ? 4 : opcode == OP_FRAME ? 8 : 0;
}

static Error *find_recalled(Arena *arena, PickleFolds *folds) {
    PickleInput *input = &folds->machine.input;
    for (;;) {
        uint8_t opcode;
        uint64_t index = 0;
        Pickle *value;
        TRY(pickle_input_byte(input, &opcode));
        if (opcode == OP_STOP)
            return NULL;
        if (count_width(opcode)) {
            TRY(pickle_input_count(input, count_width(opcode), &index));
        } else if (!takes_no_input(opcode)) {
            use_arena(folds, NULL);
            TRY(pickle_input_value(input, opcode, &value));
        }
        if (is_recall(opcode) && !map_get_bytes(&folds->recalled, &index, sizeof index)) {
            TRY(pickle_input_charge(input, RECALLED_BYTES));
            map_put_bytes(arena, &folds->recalled, arena_copy(arena, &index, sizeof index), sizeof index,
                          NEW(arena, Pickle *));
        }
    }
}

/* From the opcode that recalls its class to the one that sets its state. */
static Error *read_object(PickleFolds *folds, Arena *arena, uint64_t offset, const Pickle **object) {
    Machine *machine = &folds->machine;
    use_arena(folds, arena);
    pickle_input_seek(&machine->input, offset);
    machine->input.charged = PICKLE_GRAPH_BYTES - MAX_FOLD_BYTES;
    machine->stack.count = machine->marks.count = 0;
    for (size_t i = 0; i < MAX_FOLD_OPCODES; i++) {
        uint8_t opcode;
        TRY(pickle_input_byte(&machine->input, &opcode));
        TRY(machine_step(machine, opcode));
        if (opcode == OP_BUILD && machine->stack.count == 1 && !machine->marks.count) {
            *object = machine->stack.items[0];
            return (*object)->is_unshared ? NULL : error_new("an object of the pickle is shared");
        }
    }
    return error_new("an object of the pickle does not end");
}

/* The machine has just recalled a class, at that offset. If its object folds, that takes the class's place. */
static bool try_to_fold(PickleFolds *folds, Machine *machine, uint64_t offset) {
    const Pickle *object;
    folds->machine.memo_count = machine->memo_count;
    AUTO(error) Error *error = read_object(folds, NULL, offset, &object);
    if (error)
        return false;
    Pickle *folded = machine->stack.items[machine->stack.count - 1] = pickle_new(machine->arena, PICKLE_FOLDED);
    folded->integer = (int64_t)offset;
    machine->memo_count = folds->machine.memo_count;
    pickle_input_seek(&machine->input, pickle_input_offset(&folds->machine.input));
    return true;
}

static Error *run(PickleFolds *folds, Machine *machine, bool (*is_folded)(const Pickle *class)) {
    for (size_t trials = SPARE_TRIALS;;) {
        uint64_t offset = pickle_input_offset(&machine->input);
        uint8_t opcode;
        TRY(pickle_input_byte(&machine->input, &opcode));
        if (opcode == OP_STOP)
            return NULL;
        TRY(machine_step(machine, opcode));
        const Pickle *top = is_recall(opcode) ? machine->stack.items[machine->stack.count - 1] : NULL;
        if (!trials || !pickle_is(top, PICKLE_GLOBAL) || !is_folded(top))
            continue;
        TRY(pickle_input_charge(&machine->input, sizeof(Pickle)));
        trials = try_to_fold(folds, machine, offset) ? trials + 1 : trials - 1;
    }
}

Error *pickle_read_folded(Arena *arena, const Bytes *bytes, Reading *reading, bool (*is_folded)(const Pickle *class),
                          const Pickle **root, PickleFolds **made) {
    PickleFolds *folds = *made = NEW(arena, PickleFolds);
    arena_defer(arena, free_brief, folds);
    machine_start(&folds->machine, arena, arena, bytes, reading, 0);
    TRY(find_recalled(arena, folds));

    AUTO(arena) Arena *scratch = arena_new();
    Machine machine;
    machine_start(&machine, arena, scratch, bytes, reading, 0);
    machine.recalled = folds->machine.recalled = &folds->recalled;
    folds->machine.fold = FOLD_ON_TRIAL;
    TRY(run(folds, &machine, is_folded));
    folds->machine.fold = FOLD_KNOWN;
    Pickle *top = NULL;
    TRY(machine_peek(&machine, &top));
    *root = top;
    return NULL;
}

Error *pickle_unfold(PickleFolds *folds, Arena *arena, const Pickle **node) {
    return pickle_is(*node, PICKLE_FOLDED) ? read_object(folds, arena, (uint64_t)(*node)->integer, node) : NULL;
}
