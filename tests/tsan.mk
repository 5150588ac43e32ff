# The stress test against a daemon built with ThreadSanitizer.
.PHONY: tsan
tsan: test-env
	AVGFS_SANITIZED=1 $(MAKE) BUILD=$(BUILD)/tsan TEST_ENV=$(TEST_ENV) CC=clang CFLAGS='-O1 -g -fsanitize=thread' \
		PYTEST_ARGS='-k test_stress' loaders
