# The stress test against a daemon built with ThreadSanitizer.
# libzip calls mktime, which without TZ reloads the zone each time, under a lock that the sanitizer cannot see.
.PHONY: tsan
tsan: test-env
	TZ=UTC AVGFS_SANITIZED=1 $(MAKE) BUILD=$(BUILD)/tsan TEST_ENV=$(TEST_ENV) CC=clang \
		CFLAGS='-O1 -g -fsanitize=thread' PYTEST_ARGS='-k test_stress' loaders
