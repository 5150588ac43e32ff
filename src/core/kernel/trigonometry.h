/* Made of + - * / and sqrt, because the last bits of libm's functions differ from machine to machine. */
#pragma once

/* Good to 1e-14 for angles of up to a million. */
double sine(double angle);
double cosine(double angle);
/* Of a number from -1 to 1. */
double arc_cosine(double value);
