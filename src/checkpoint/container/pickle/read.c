/* The pickle machine, where a call makes a node that records it. */
#include "checkpoint/container/pickle/machine.h"
#include "checkpoint/container/pickle/opcodes.h"

#include <inttypes.h>
#include <string.h>

/* MEMO_SLACK is how far a memo index may run ahead of the bytes read. Writers count up from 0. */
enum { HIGHEST_PROTOCOL = 5, MEMO_SLACK = 65536 };

MAKES_ERROR static Error *damaged(const char *what) {
    return error_new("the pickle is damaged: %s", what);
}

/* A full array grows by half. */
static Error *charge_growth(Machine *machine, size_t count, size_t capacity) {
    return count < capacity ? NULL : pickle_input_charge(&machine->input, (capacity / 2 + 2) * sizeof(void *));
}

static Error *charge_node(Machine *machine, size_t item_count) {
    return pickle_input_charge(&machine->input, sizeof(Pickle) + item_count * sizeof(Pickle *));
}

static Error *push(Machine *machine, Pickle *node) {
    TRY(charge_growth(machine, machine->stack.count, machine->stack.capacity));
    VEC_PUSH(machine->scratch, &machine->stack, node);
    return NULL;
}

static Error *push_new(Machine *machine, Pickle *node) {
    node->is_unshared = true;
    return push(machine, node);
}

static Error *push_again(Machine *machine, Pickle *node) {
    node->is_unshared = false;
    return push(machine, node);
}

static size_t above_mark(const Machine *machine) {
    return machine->stack.count - (machine->marks.count ? machine->marks.items[machine->marks.count - 1] : 0);
}

/* Nodes taken off the stack. They stay where they are until the next push. */
typedef struct {
    Pickle **items;
    size_t count;
} Taken;

#define TO_MARK SIZE_MAX

static Error *take(Machine *machine, size_t count, Taken *taken) {
    size_t available = above_mark(machine);
    if (count == TO_MARK ? !machine->marks.count : count > available)
        return damaged("its stack runs empty");
    if (count == TO_MARK) {
        count = available;
        machine->marks.count--;
    }
    machine->stack.count -= count;
    *taken = (Taken){machine->stack.items + machine->stack.count, count};
    return NULL;
}

Error *machine_peek(Machine *machine, Pickle **node) {
    if (!above_mark(machine))
        return damaged("its stack runs empty");
    *node = machine->stack.items[machine->stack.count - 1];
    return NULL;
}

static Error *set_mark(Machine *machine) {
    TRY(charge_growth(machine, machine->marks.count, machine->marks.capacity));
    VEC_PUSH(machine->scratch, &machine->marks, machine->stack.count);
    return NULL;
}

static Error *make_container(Machine *machine, PickleKind kind, size_t count) {
    Taken taken = {0};
    TRY(take(machine, count, &taken));
    TRY(charge_node(machine, kind == PICKLE_TUPLE ? taken.count : 2 * taken.count));
    return push_new(machine, pickle_new_items(machine->arena, kind, (const Pickle **)taken.items, taken.count));
}

static Error *fill_container(Machine *machine, PickleKind kind, size_t count) {
    Taken taken = {0};
    Pickle *target = NULL;
    TRY(take(machine, count, &taken));
    TRY(machine_peek(machine, &target));
    if (target->kind != kind && (target->kind != PICKLE_OBJECT || kind == PICKLE_SET))
        return damaged("it adds items to something that holds none");
    if (kind == PICKLE_DICT && taken.count % 2)
        return damaged("a key has no value");
    /* Room doubles, and small arrays are left behind as it does. */
    TRY(charge_node(machine, 4 * taken.count));
    for (size_t i = 0; i < taken.count; i += kind == PICKLE_DICT ? 2 : 1) {
        if (kind == PICKLE_DICT)
            pickle_add(machine->arena, target, taken.items[i], taken.items[i + 1]);
        else
            pickle_append(machine->arena, target, taken.items[i]);
    }
    return NULL;
}

/* Python 2 gave an OrderedDict its items as an argument, a list of pairs. */
static Error *modernise_ordered_dict(Machine *machine, Pickle *object) {
    const Pickle *pairs = pickle_at(object->items[PART_ARGUMENTS], 0);
    if (!pickle_is(pairs, PICKLE_LIST) || !pickle_is_object(object, "collections", "OrderedDict"))
        return NULL;
    TRY(charge_node(machine, 8 * (size_t)pairs->count + 2));
    object->items[PART_ARGUMENTS] = pickle_new(machine->arena, PICKLE_TUPLE);
    for (size_t i = 0; i < pairs->count; i++) {
        if (pickle_length(pairs->items[i]) != 2)
            return damaged("a key has no value");
        pickle_add(machine->arena, object, pickle_at(pairs->items[i], 0), pickle_at(pairs->items[i], 1));
    }
    return NULL;
}

static Error *push_object(Machine *machine, PickleCall call, const Pickle *callable, const Pickle *arguments) {
    TRY(charge_node(machine, PART_COUNT));
    Pickle *object = pickle_new_object(machine->arena, call, callable, arguments);
    TRY(modernise_ordered_dict(machine, object));
    return push_new(machine, object);
}

static Error *make_object(Machine *machine, PickleCall call) {
    Taken taken = {0};
    if (call == CALL_NEW_KEYWORDS)
        TRY(make_container(machine, PICKLE_TUPLE, 2));
    TRY(take(machine, 2, &taken));
    if (taken.items[1]->kind != PICKLE_TUPLE)
        return damaged("the arguments of a call are not a tuple");
    return push_object(machine, call, taken.items[0], taken.items[1]);
}

/* An instance of an old-style class of Python 2. The class comes first after the mark. */
static Error *make_old_object(Machine *machine) {
    Taken taken = {0};
    TRY(take(machine, TO_MARK, &taken));
    if (!taken.count--)
        return damaged("an object has no class");
    const Pickle *class = *taken.items++;
    TRY(charge_node(machine, taken.count));
    const Pickle *arguments = pickle_new_items(machine->arena, PICKLE_TUPLE, (const Pickle **)taken.items, taken.count);
    return push_object(machine, CALL_OLD_CLASS, class, arguments);
}

static Error *set_state(Machine *machine) {
    Taken taken = {0};
    Pickle *object = NULL;
    TRY(take(machine, 1, &taken));
    TRY(machine_peek(machine, &object));
    if (object->kind != PICKLE_OBJECT || object->items[PART_STATE])
        return damaged("it gives a state to something that takes none");
    object->items[PART_STATE] = taken.items[0];
    return NULL;
}

static Error *discard(Machine *machine) {
    Taken taken = {0};
    if (!above_mark(machine))
        return take(machine, TO_MARK, &taken);
    TRY(take(machine, 1, &taken));
    /* A call whose result is thrown away, of setter(object, state), stands in for BUILD. */
    const Pickle *call = taken.items[0], *arguments = pickle_part(call, PART_ARGUMENTS);
    Pickle *object = above_mark(machine) ? machine->stack.items[machine->stack.count - 1] : NULL;
    if (pickle_length(arguments) == 2 && pickle_is(object, PICKLE_OBJECT) && pickle_at(arguments, 0) == object) {
        object->items[PART_STATE] = pickle_at(arguments, 1);
        object->items[PART_STATE_SETTER] = pickle_part(call, PART_CALLABLE);
    }
    return NULL;
}

static Error *remember_if_recalled(Machine *machine, uint64_t index, Pickle *node) {
    Pickle **place = machine->fold == FOLD_KNOWN ? NULL : map_get_bytes(machine->recalled, &index, sizeof index);
    if (place && machine->fold)
        return error_new("an object of the pickle is shared");
    if (place)
        *place = node;
    return NULL;
}

static Error *remember_at(Machine *machine, uint64_t index) {
    Pickle *node = NULL;
    TRY(machine_peek(machine, &node));
    if (index > pickle_input_offset(&machine->input) - machine->input.start + MEMO_SLACK)
        return damaged("a memo index is past the limit");
    machine->memo_count = max_u64(machine->memo_count, index + 1);
    if (machine->recalled)
        return remember_if_recalled(machine, index, node);
    while (machine->memo.count <= index) {
        TRY(charge_growth(machine, machine->memo.count, machine->memo.capacity));
        VEC_PUSH(machine->scratch, &machine->memo, NULL);
    }
    machine->memo.items[index] = node;
    return NULL;
}

static Error *remember(Machine *machine, unsigned width) {
    uint64_t index;
    TRY(pickle_input_count(&machine->input, width, &index));
    return remember_at(machine, index);
}

static Error *recall(Machine *machine, unsigned width) {
    uint64_t index;
    TRY(pickle_input_count(&machine->input, width, &index));
    Pickle **place = machine->recalled             ? map_get_bytes(machine->recalled, &index, sizeof index)
                     : index < machine->memo.count ? &machine->memo.items[index]
                                                   : NULL;
    if (!place || !*place)
        return damaged("it refers to an object that it never stored");
    if (machine->fold && pickle_has_items(*place))
        return error_new("an object of the pickle is shared");
    return push_again(machine, *place);
}

static Error *make_global(Machine *machine) {
    Taken taken = {0};
    Pickle *node = NULL;
    TRY(take(machine, 2, &taken));
    TRY(pickle_input_global(&machine->input, pickle_string(taken.items[0]), pickle_string(taken.items[1]), &node));
    return push_new(machine, node);
}

static Error *push_value(Machine *machine, uint8_t opcode) {
    Pickle *node = NULL;
    TRY(pickle_input_value(&machine->input, opcode, &node));
    return push_new(machine, node);
}

Error *machine_step(Machine *machine, uint8_t opcode) {
    uint64_t number;
    Taken taken = {0};
    Pickle *node = NULL;
    switch (opcode) {
    case OP_PROTO:
        TRY(pickle_input_count(&machine->input, 1, &number));
        return number > HIGHEST_PROTOCOL ? error_new("pickle protocol %" PRIu64 " is not supported", number) : NULL;
    case OP_FRAME:
        return pickle_input_count(&machine->input, 8, &number);
    case OP_MARK:
        return set_mark(machine);
    case OP_POP:
        return discard(machine);
    case OP_POP_MARK:
        return take(machine, TO_MARK, &taken);
    case OP_DUP:
        TRY(machine_peek(machine, &node));
        return push_again(machine, node);
    case OP_EMPTY_TUPLE:
    case OP_TUPLE:
        return make_container(machine, PICKLE_TUPLE, opcode == OP_TUPLE ? TO_MARK : 0);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return make_container(machine, PICKLE_TUPLE, (size_t)(opcode - OP_TUPLE1) + 1);
    case OP_EMPTY_LIST:
        return make_container(machine, PICKLE_LIST, 0);
    case OP_EMPTY_DICT:
        return make_container(machine, PICKLE_DICT, 0);
    case OP_EMPTY_SET:
        return make_container(machine, PICKLE_SET, 0);
    case OP_FROZENSET:
        return make_container(machine, PICKLE_FROZENSET, TO_MARK);
    case OP_APPEND:
    case OP_APPENDS:
        return fill_container(machine, PICKLE_LIST, opcode == OP_APPENDS ? TO_MARK : 1);
    case OP_SETITEM:
    case OP_SETITEMS:
        return fill_container(machine, PICKLE_DICT, opcode == OP_SETITEMS ? TO_MARK : 2);
    case OP_ADDITEMS:
        return fill_container(machine, PICKLE_SET, TO_MARK);
    case OP_BINPERSID:
        return make_container(machine, PICKLE_PERSISTENT, 1);
    case OP_STACK_GLOBAL:
        return make_global(machine);
    case OP_REDUCE:
        return make_object(machine, CALL_REDUCE);
    case OP_NEWOBJ:
        return make_object(machine, CALL_NEW);
    case OP_NEWOBJ_EX:
        return make_object(machine, CALL_NEW_KEYWORDS);
    case OP_OBJ:
        return make_old_object(machine);
    case OP_BUILD:
        return set_state(machine);
    case OP_MEMOIZE:
        return remember_at(machine, machine->fold == FOLD_KNOWN ? 0 : machine->memo_count);
    case OP_BINPUT:
    case OP_LONG_BINPUT:
        return remember(machine, opcode == OP_BINPUT ? 1 : 4);
    case OP_BINGET:
    case OP_LONG_BINGET:
        return recall(machine, opcode == OP_BINGET ? 1 : 4);
    default:
        return push_value(machine, opcode);
    }
}

void machine_start(Machine *machine, Arena *arena, Arena *scratch, const Bytes *bytes, Reading *reading,
                   uint64_t offset) {
    *machine = (Machine){
        .input = {arena, arena, bytes, reading, .start = offset, .fetched = offset, .line = {.arena = scratch}},
        .arena = arena,
        .scratch = scratch,
    };
    machine->stack.items = arena_reserve(scratch, NULL, &machine->stack.capacity, 32, sizeof(Pickle *));
}

Error *pickle_read(Arena *arena, const Bytes *bytes, Reading *reading, uint64_t *offset, const Pickle **root) {
    AUTO(arena) Arena *scratch = arena_new();
    Machine machine;
    machine_start(&machine, arena, scratch, bytes, reading, *offset);
    for (;;) {
        uint8_t opcode;
        TRY(pickle_input_byte(&machine.input, &opcode));
        if (opcode == OP_STOP)
            break;
        TRY(machine_step(&machine, opcode));
    }
    Pickle *top = NULL;
    TRY(machine_peek(&machine, &top));
    *root = top;
    *offset = pickle_input_offset(&machine.input);
    return NULL;
}
