"""Commands that take the arguments of well-known averaging and conversion scripts."""
