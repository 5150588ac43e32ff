#include "core/kernel/trigonometry.h"

#include <math.h>

/* Half of pi in two parts. The first has 33 bits, so its product with a whole number below 2^20 is exact. */
#define QUARTER_TURN_HEAD 0x1.921FB544p0
#define QUARTER_TURN_TAIL 0x1.0B4611A626331p-34

enum { SERIES_TERMS = 10, HALVINGS = 3 };

/* 1 - x²/(k(k+1)) * (1 - x²/((k+2)(k+3)) * ...): the cosine for k = 1, and the sine over x for k = 2. */
static double series(double x, int k) {
    double sum = 1;
    for (int n = k + 2 * SERIES_TERMS; n >= k; n -= 2)
        sum = 1 - x * x / (n * (n + 1)) * sum;
    return sum;
}

static double sine_turned(double angle, double quarters) {
    double whole = floor(angle / M_PI_2 + 0.5), rest = angle - whole * QUARTER_TURN_HEAD - whole * QUARTER_TURN_TAIL;
    double quadrant = whole + quarters - 4 * floor((whole + quarters) / 4);
    double value = quadrant == 0 || quadrant == 2 ? rest * series(rest, 2) : series(rest, 1);
    return quadrant < 2 ? value : -value;
}

double sine(double angle) {
    return sine_turned(angle, 0);
}

double cosine(double angle) {
    return sine_turned(angle, 1);
}

/* Of a number from 0 to 1. The angle is halved until its series is short. */
static double arc_tangent(double x) {
    for (int i = 0; i < HALVINGS; i++)
        x /= 1 + sqrt(1 + x * x);
    double sum = 0;
    for (int n = 2 * SERIES_TERMS + 1; n > 0; n -= 2)
        sum = 1.0 / n - x * x * sum;
    return (1 << HALVINGS) * x * sum;
}

double arc_cosine(double value) {
    double angle = 2 * arc_tangent(sqrt((1 - fabs(value)) / (1 + fabs(value))));
    return value < 0 ? M_PI - angle : angle;
}
