// Cross-compiled and emulated by `make neon`.
#include "kernel_cases.h"

enum { CASES = 2000 };

int main(void) {
    const Kernel *kernel;
    if (kernel_choose("auto", &kernel) || strcmp(kernel->name, "neon") != 0) {
        fputs("the NEON kernel was not chosen\n", stderr);
        return EXIT_FAILURE;
    }
    if (!kernel_equals_portable(kernel, CASES))
        return EXIT_FAILURE;
    printf("NEON equals plain C on %d cases\n", CASES);
    return EXIT_SUCCESS;
}
