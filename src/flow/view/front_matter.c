#include "flow/view/front_matter.h"
#include "core/io/document.h"

#include <string.h>

#define BLANK " \t\r\n"

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line != '\0');
}

static bool is_fence(const char *line) {
    return string_starts(line, "---") && line + 3 + strspn(line + 3, BLANK) >= next_line(line);
}

/* Empty where there is none. */
static Span find_yaml(const char *readme, const char **body) {
    *body = readme + (string_starts(readme, "\xef\xbb\xbf") ? 3 : 0);
    const char *first = *body + strspn(*body, BLANK);
    for (const char *line = next_line(first); is_fence(first) && *line; line = next_line(line)) {
        if (is_fence(line)) {
            *body = next_line(line);
            return (Span){next_line(first), (size_t)(line - next_line(first))};
        }
    }
    return (Span){"", 0};
}

/* Trainers write a local base as "/data/base", and as the tag "base_model:adapter:/data/base". The Hub refuses both. */
static void add_item(Arena *arena, Strings *items, const char *item) {
    bool is_wanted = item && !string_matches(item, "/* base_model:*:/* base_model:/*");
    FOR_EACH (known, *items)
        is_wanted &= !string_equal(*known, item);
    if (is_wanted)
        VEC_PUSH(arena, items, item);
}

static void add_list(Text *text, const Document *root, const char *key, Strings more) {
    Strings items = {0};
    const Document *own = document_get(root, key);
    if (document_is(own, DOCUMENT_LIST)) {
        FOR_EACH (member, own->members)
            add_item(text->arena, &items, document_text(text->arena, member->value));
    } else if (own && !document_is(own, DOCUMENT_NULL)) {
        add_item(text->arena, &items, document_text(text->arena, own));
    }
    FOR_EACH (item, more)
        add_item(text->arena, &items, *item);
    if (items.count)
        text_format(text, "%s:\n", key);
    FOR_EACH (item, items) {
        text_add(text, "- ");
        json_quote(text, *item);
        text_add(text, "\n");
    }
}

static void add_other_keys(Text *text, Span yaml, const Document *root) {
    bool is_kept = true;
    uint32_t number = 1;
    for (const char *line = yaml.start; line < yaml.start + yaml.length; line = next_line(line), number++) {
        for (size_t i = 0; root && i < root->members.count; i++) {
            if (root->members.items[i].line == number)
                is_kept = !string_matches(root->members.items[i].key, "base_model tags");
        }
        if (is_kept)
            text_append(text, line, (size_t)(next_line(line) - line));
    }
}

Error *front_matter_extend(Text *text, const char *readme, Strings base_models, Strings tags, const char **body) {
    Span yaml = find_yaml(readme, body);
    const Document *root = NULL, *written;
    if (strspn(yaml.start, BLANK) < yaml.length)
        TRY(document_parse_yaml(text->arena, yaml, &root));
    root = document_is(root, DOCUMENT_MAP) && root->members.count ? root : NULL;
    /* transformers writes "{}" for none. */
    bool is_empty = !root && string_starts(yaml.start, "{}");
    Text result = {.arena = text->arena};
    if (!is_empty)
        add_other_keys(&result, yaml, root);
    add_list(&result, root, "base_model", base_models);
    add_list(&result, root, "tags", tags);
    AUTO(error) Error *broken = document_parse_yaml(text->arena, (Span){result.data, result.length}, &written);
    for (size_t i = 0; !broken && root && i < root->members.count; i++) {
        const char *key = root->members.items[i].key;
        if (!string_equal(key, "base_model") && !document_get(written, key))
            broken = error_new("%s would be lost", key);
    }
    if (broken)
        return error_new("its front matter cannot be extended\nWrite it as a map, with each key on a line of its own.");
    text_format(text, "---\n%s---\n", result.data);
    return NULL;
}
