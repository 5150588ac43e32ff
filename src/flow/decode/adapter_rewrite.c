/* Keeping an adapter's settings true of its combined factors. */
#include "core/base/map.h"
#include "flow/decode/adapter_private.h"
#include "flow/decode/revise.h"

#include <inttypes.h>
#include <string.h>

static Error *rewrite_config(Arena *arena, const Adapter *adapter, const NewRank *ranks, size_t count,
                             bool sets_targets, Span *config) {
    bool has_prefixes = !adapter->config && !json_get(adapter->metadata, "r");
    Map by_prefix = {0};
    Strings prefixes = {0};
    for (const NewRank *rank = ranks; rank < ranks + count; rank++) {
        const char *prefix = has_prefixes ? rank->module->prefix : "";
        ModuleRanks *modules = map_get(&by_prefix, prefix);
        if (!modules) {
            map_put(arena, &by_prefix, prefix, modules = NEW(arena, ModuleRanks));
            VEC_PUSH(arena, &prefixes, prefix);
        }
        VEC_PUSH(arena, modules, (ModuleRank){rank->module->target, rank->rank});
    }
    FOR_EACH (prefix, prefixes)
        TRY(peft_config_rewrite(arena, *prefix, map_get(&by_prefix, *prefix), sets_targets, config));
    return NULL;
}

static Error *replace_string(Arena *arena, Span *object, const char *key, const char *string) {
    Span old;
    Text quoted = {.arena = arena};
    json_quote(&quoted, string);
    TRY(json_find_member(arena, *object, key, &old));
    return old.start ? json_set_member(arena, *object, key, quoted.data, object) : NULL;
}

static Error *rewrite_metadata(Arena *arena, const Adapter *adapter, const NewRank *ranks, size_t count,
                               bool sets_targets, Span *metadata) {
    const cJSON *parsed;
    TRY(json_parse(arena, *metadata, &parsed));
    const char *text = json_get_string(parsed, DIFFUSERS_METADATA);
    if (text) {
        Span config = {text, strlen(text)};
        TRY(rewrite_config(arena, adapter, ranks, count, sets_targets, &config));
        TRY(replace_string(arena, metadata, DIFFUSERS_METADATA, arena_substring(arena, config.start, config.length)));
    }
    /* kohya's own word for ranks that differ between modules. */
    const char *rank = arena_format(arena, "%" PRIu64, ranks->rank);
    for (size_t i = 1; i < count; i++)
        rank = ranks[i].rank == ranks->rank ? rank : "Dynamic";
    TRY(replace_string(arena, metadata, "ss_network_dim", rank));
    TRY(replace_string(arena, metadata, "ss_network_alpha", rank));
    /* It holds the ranks of convolutions and blocks. */
    return replace_string(arena, metadata, "ss_network_args", "{}");
}

Error *adapter_rewrite(const Adapter *adapter, Reading *reading, const NewRank *ranks, size_t count, bool sets_targets,
                       Catalog *copy, size_t position) {
    AUTO(arena) Arena *scratch = arena_new();
    if (adapter->config) {
        const SideFile *file = adapter_config_file(scratch, adapter->catalog, adapter->model);
        const cJSON *json;
        Span text;
        TRY(json_read(scratch, file->bytes, reading, &json, &text));
        TRY_IN(rewrite_config(scratch, adapter, ranks, count, sets_targets, &text), "%s", file->bytes->name);
        revise_text(copy, file, text);
    } else if (adapter_file_metadata(adapter->model)) {
        Span text = {adapter_file_metadata(adapter->model), strlen(adapter_file_metadata(adapter->model))};
        TRY_IN(rewrite_metadata(scratch, adapter, ranks, count, sets_targets, &text), "%s", copy->path);
        Model *model = revise_model(copy, position);
        FOR_EACH (file, model->files)
            (*file)->detail = arena_substring(copy->arena, text.start, text.length);
    }
    return NULL;
}
