# The stress test, and views made at once, against a daemon built with ThreadSanitizer.
# libzip calls mktime, which without TZ reloads the zone each time, under a lock that the sanitizer cannot see.
.PHONY: tsan
tsan: test-env
	$(MAKE) BUILD=$(BUILD)/tsan CC=clang CFLAGS='-O1 -g -fsanitize=thread' all
	TZ=UTC AVGFS_SANITIZED=1 AVGFS=$(abspath $(BUILD)/tsan/avgfs) $(PYTHON) -m pytest tests/front/test_stress.py tests/flow/test_shared_views.py
