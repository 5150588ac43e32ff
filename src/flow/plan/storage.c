/* What the format of the view makes of the format and dtype options. */
#include "flow/plan/plan_private.h"

Error *check_formats(const Planner *planner) {
    const Options *options = planner->options;
    FOR_EACH (model, planner->plan->models) {
        const Format *format = model->format;
        if (format->converter && format != model->model->format)
            return error_new("%s: is not %s, and avgfs does not convert to that format\n"
                             "Export the average as it is, and convert that with %s.",
                             planner->plan->template->path, format->name, format->converter);
        if (options->quantises && !format->note_encoding)
            return error_usage("the dtype q8_0 is only for GGUF, but the view is %s", format->name);
        if (options->dtype == DTYPE_F64 && format->note_encoding)
            return error_usage("llama.cpp does not run float64: use --dtype float32, or --format safetensors");
    }
    return NULL;
}

Error *note_encodings(Planner *planner) {
    const Options *options = planner->options;
    FOR_EACH (model, planner->plan->models) {
        FOR_EACH (each, model->outputs) {
            Output *output = *each;
            bool is_writable = output->mix || (model->is_native && !output->is_added);
            if (!model->format->note_encoding || output->fate == FATE_DROPPED || !is_writable)
                continue;
            if (options->dtype && !output->mix && !output->is_kept)
                return command_hint(error_new("\"%s\" is quantised as %s, so --dtype needs --dequantize", output->id,
                                              output->entry->opaque),
                                    planner->recipe->command, "--dequantize");
            model->format->note_encoding(output, options->quantises);
        }
    }
    return NULL;
}
