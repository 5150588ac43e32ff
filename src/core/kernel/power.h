/* Made of + - * / and exact scalings by 2, because the last bits of libm's pow differ from machine to machine. */
#pragma once

/* For a base above 0 and at most 1, and a finite exponent from 0 up. Good to 1e-14 of a result above 1e-10. */
double power_of_fraction(double base, double exponent);
