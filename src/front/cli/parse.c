#include "front/cli/cli.h"

#include <string.h>
#include <unistd.h>

typedef struct {
    Invocation *invocation;
    char **next;
} Parser;

static Error *take_value(Parser *parser, const char *name, const char *argument, const char **value) {
    if (!*value && !*parser->next)
        return error_usage("--%s needs a value: %s", name, argument);
    if (!*value)
        *value = *parser->next++;
    return NULL;
}

/* Of "name" or "name=value". value is NULL for the first. */
static const char *split_assignment(Arena *arena, const char *word, const char **value) {
    size_t length = strcspn(word, "=");
    *value = word[length] ? word + length + 1 : NULL;
    return arena_substring(arena, word, length);
}

static Error *set_listed_option(Invocation *invocation, const char *option) {
    bool taken;
    TRY(daemon_take_option(invocation->arena, &invocation->daemon, option, &taken));
    if (taken || !*option)
        return NULL;
    const char *value, *name = split_assignment(invocation->arena, option, &value);
    OptionId id;
    TRY(option_find(name, &id));
    if (option_info(id)->argument && !value)
        return error_usage("-o %s needs a value: %s=%s", name, name, option_info(id)->argument);
    return options_set(invocation->arena, &invocation->request.options, id, value);
}

/* A comma ends an option unless a backslash precedes it, or a number follows as in weights=1,-0.5,2. */
static Error *parse_option_list(Invocation *invocation, const char *list) {
    do {
        Text option = {.arena = invocation->arena};
        for (; *list && (*list != ',' || strspn(list + 1, "0123456789+-.")); list++) {
            if (*list == '\\' && (list[1] == ',' || list[1] == '\\'))
                list++;
            text_append(&option, list, 1);
        }
        TRY(set_listed_option(invocation, text_string(&option)));
    } while (*list++);
    return NULL;
}

static Error *set_flag(Parser *parser, FlagId id, const char *value) {
    Invocation *invocation = parser->invocation;
    const FlagInfo *flag = flag_info(id);
    if (!flag_applies(id, invocation->command))
        return error_usage("%s has no option --%s", command_info(invocation->command)->name, flag->name);
    if (flag->argument)
        TRY(take_value(parser, flag->name, flag->argument, &value));
    else if (value)
        return error_usage("--%s takes no value", flag->name);
    invocation->flags[id] = value = value ? value : "";
    if (id == FLAG_SINGLE_THREAD)
        invocation->daemon.worker_limit = 1;
    invocation->daemon.foreground |= id == FLAG_FOREGROUND;
    return parse_option_list(invocation, id == FLAG_OPTIONS ? value : id == FLAG_DEBUG ? "debug" : "");
}

static Error *parse_long(Parser *parser, const char *word) {
    Invocation *invocation = parser->invocation;
    const char *value, *name = split_assignment(invocation->arena, word, &value);
    for (FlagId id = 0; id < FLAG_COUNT; id++)
        if (string_equal(name, flag_info(id)->name))
            return set_flag(parser, id, value);
    if (invocation->command == COMMAND_UNMOUNT)
        return error_usage("unmount has no option --%s", name);
    OptionId id;
    TRY(option_find(name, &id));
    if (option_info(id)->argument)
        TRY(take_value(parser, name, option_info(id)->argument, &value));
    return options_set(invocation->arena, &invocation->request.options, id, value);
}

static Error *parse_letters(Parser *parser, const char *letters) {
    for (; *letters; letters++) {
        FlagId id = 0;
        while (id < FLAG_COUNT && flag_info(id)->letter != *letters)
            id++;
        if (id == FLAG_COUNT)
            return error_usage("unknown option -%c", *letters);
        if (flag_info(id)->argument)
            return set_flag(parser, id, letters[1] ? letters + 1 : NULL);
        TRY(set_flag(parser, id, NULL));
    }
    return NULL;
}

static void add_words(Text *text, char *const *from, char *const *to) {
    for (; from != to && *from; from++) {
        text_add(text, text->length ? " " : "");
        text_shell_word(text, *from);
    }
}

static Error *assign_operands(Invocation *invocation) {
    const CommandInfo *command = command_info(invocation->command);
    Strings *sources = &invocation->request.sources;
    FOR_EACH (operand, *sources)
        if (!**operand)
            return error_usage("a path is empty");
    if (invocation->command == COMMAND_UNMOUNT ? sources->count != 1 : sources->count < (command->target ? 2 : 1))
        return error_usage("%s needs %s", command->name, command->operands);
    if (invocation->command == COMMAND_EXEC && !*invocation->program)
        return error_usage("exec needs %s", command->operands);

    Text tail = {.arena = invocation->arena};
    if (command->target) {
        invocation->target = sources->items[--sources->count];
        text_shell_word(&tail, invocation->target);
    } else if (invocation->command == COMMAND_EXEC) {
        text_add(&tail, "--");
        add_words(&tail, invocation->program, NULL);
    }
    invocation->request.command_tail = text_string(&tail);
    return NULL;
}

Error *cli_parse(Invocation *invocation, char **words) {
    Parser parser = {invocation, words + 1};
    for (CommandId id = 0; id < COMMAND_COUNT && parser.next == words + 1; id++)
        if (string_equal(*parser.next, command_info(id)->name)) {
            invocation->command = id;
            parser.next++;
        }
    if (*parser.next && parser.next == words + 1 && string_matches(*parser.next, "umount help") &&
        access(*parser.next, F_OK))
        return error_usage("there is no command \"%s\"; did you mean %s?", *parser.next,
                           **parser.next == 'h' ? "--help" : "unmount");
    Text head = {.arena = invocation->arena};
    add_words(&head, words, parser.next);

    /* Options may follow operands, which is how mount(8) passes them. */
    for (bool options_ended = false; *parser.next;) {
        char **word = parser.next++;
        if (options_ended || **word != '-' || !(*word)[1]) {
            /* So that a path is no option when it is printed in another command. */
            const char *path = **word == '-' ? path_join(invocation->arena, ".", *word) : *word;
            VEC_PUSH(invocation->arena, &invocation->request.sources, path);
        } else if (!string_equal(*word, "--")) {
            TRY((*word)[1] == '-' ? parse_long(&parser, *word + 2) : parse_letters(&parser, *word + 1));
            add_words(&head, word, parser.next);
        } else if (invocation->command == COMMAND_EXEC) {
            break;
        } else {
            options_ended = true;
        }
    }
    invocation->program = parser.next;
    invocation->request.command_head = text_string(&head);
    bool only_prints =
        invocation->flags[FLAG_HELP] || invocation->flags[FLAG_VERSION] || invocation->flags[FLAG_LIST_OPTIONS];
    return only_prints ? NULL : assign_operands(invocation);
}
