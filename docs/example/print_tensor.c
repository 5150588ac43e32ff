/* Prints one tensor of the average of a run's last three checkpoints.
 *
 *     cc print_tensor.c $(pkg-config --cflags --libs avgfs) -o print_tensor
 *     ./print_tensor run model.norm.weight */
#include <avgfs.h>
#include <stdio.h>
#include <stdlib.h>

static void check(avgfs_error *error) {
    if (error) {
        fprintf(stderr, "%s\n", avgfs_error_message(error));
        avgfs_error_free(error);
        exit(1);
    }
}

int main(int count, char **words) {
    if (count != 3)
        return 2;
    avgfs_view *view;
    size_t index, length = 1;
    check(avgfs_open((const char *[]){words[1], NULL}, (const char *[]){"last=3", NULL}, &view));
    check(avgfs_find(view, words[2], &index));
    const avgfs_tensor *tensor = avgfs_tensor_at(view, index);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        length *= tensor->shape[axis];

    double *values = calloc(length + 1, sizeof *values);
    if (!values)
        return 1;
    avgfs_request request = {.tensor = index, .dtype = "float64", .data = values, .size = length * sizeof *values};
    check(avgfs_read(view, &request, 1, NULL));
    avgfs_close(view);
    for (size_t i = 0; i < length; i++)
        printf("%.17g\n", values[i]);
    free(values);
    return 0;
}
