#include "core/kernel/power.h"

#include <math.h>

enum { LOG_TERMS = 13, EXP_TERMS = 16, BELOW_EVERY_DOUBLE = -1100 };

/* ln m = 2 atanh((m - 1) / (m + 1)), whose series is quick for m near 1. */
static double binary_logarithm(double value) {
    int shift;
    double mantissa = frexp(value, &shift);
    if (mantissa < M_SQRT1_2) {
        mantissa *= 2;
        shift--;
    }
    double ratio = (mantissa - 1) / (mantissa + 1), sum = 0;
    for (int term = LOG_TERMS; term-- > 0;)
        sum = sum * (ratio * ratio) + 1.0 / (2 * term + 1);
    return shift + 2 * ratio * sum * M_LOG2E;
}

double power_of_fraction(double base, double exponent) {
    double bits = exponent * binary_logarithm(base);
    if (bits < BELOW_EVERY_DOUBLE)
        return 0;
    int whole = (int)(bits - 0.5);
    double rest = (bits - whole) * M_LN2, sum = 1;
    for (int term = EXP_TERMS; term > 0; term--)
        sum = 1 + sum * rest / term;
    return ldexp(sum, whole);
}
