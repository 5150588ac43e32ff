#include "../support/unit.h"
#include "core/kernel/power.h"

#include <math.h>

START_TEST(it_agrees_with_libm) {
    for (int thousandths = 1; thousandths <= 1000; thousandths += 9) {
        for (int step = 0; step < 60; step++) {
            double base = thousandths / 1000.0, exponent = pow(1.3, step) - 1, expected = pow(base, exponent);
            ck_assert_double_le(fabs(power_of_fraction(base, exponent) - expected), fmax(expected, 1e-10) * 1e-14);
        }
    }
}
END_TEST

START_TEST(its_bits_are_the_same_on_every_machine) {
    ck_assert_double_eq(power_of_fraction(0.3, 7.94), 0x1.27cd958d464e8p-14);
    ck_assert_double_eq(power_of_fraction(0.999, 1000.5), 0x1.7854f15b74fa1p-2);
    ck_assert_double_eq(power_of_fraction(1e-9, 0.25), 0x1.7089380241eddp-8);
    ck_assert_double_eq(power_of_fraction(1, 7), 1);
    ck_assert_double_eq(power_of_fraction(1e-18, 1e9), 0);
}
END_TEST

UNIT_MAIN(it_agrees_with_libm, its_bits_are_the_same_on_every_machine)
