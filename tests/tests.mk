TEST_ENV ?= build/test-env
PYTHON = $(TEST_ENV)/bin/python
PYTEST = AVGFS=$(abspath $(BUILD)/avgfs) $(PYTHON) -m pytest

.PHONY: deps test-deps test-env demo unit loaders test layers lint sanitize

# Goals run in order when one of them installs the compiler and pkg-config that the next one needs.
ifneq ($(filter deps test-deps,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif

# The test tools are large, so they come along only when a later goal uses them.
deps: $(if $(filter loaders test lint sanitize bench fuzz neon,$(MAKECMDGOALS)),test-deps)
	@tests/env/install-packages tests/env/apt-build.txt

test-deps:
	@tests/env/install-packages tests/env/apt-build.txt tests/env/apt-test.txt

test-env:
	@tests/env/create $(TEST_ENV)

demo: $(BUILD)/avgfs
	@tests/demo $< $(BUILD)/demo

UNIT_SOURCES := $(sort $(wildcard tests/*/test_*.c))
UNIT_PROGRAMS := $(UNIT_SOURCES:%.c=$(BUILD)/%)
-include $(UNIT_PROGRAMS:=.d)

$(UNIT_PROGRAMS): %: %.o $(CORE)
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(CORE) $(CORE_LIBS) $(shell $(PKG_CONFIG) --libs check)

unit: $(UNIT_PROGRAMS)
	@status=0; for program in $^; do $$program || status=1; done; exit $$status

# For example: make loaders PYTEST_ARGS='-k recipe', or PYTEST_ARGS='-m opt_in'.
# A file stays on one worker, so that its fixtures are made once. PYTEST_ARGS=-n0 runs in one process.
loaders: all test-env
	$(PYTEST) tests --numprocesses=auto --maxprocesses=8 --dist=loadfile $(PYTEST_ARGS)

# The compiler works while the loaders download.
test:
	@$(MAKE) --no-print-directory -j$$(($$(nproc) + 1)) test-env all $(UNIT_PROGRAMS)
	@$(MAKE) --no-print-directory unit loaders

layers: $(SOURCES:%.c=$(BUILD)/%.o)
	@tests/layers src $(BUILD)/src

lint: layers test-env
	@tests/lint $(PYTHON) $(AVGFS_CFLAGS)

# With clang both sanitizers write to the log that the tests watch; gcc's UBSan writes to the daemon's closed stderr.
SANITIZE_CFLAGS := -O1 -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all

# Python cannot load a sanitized library, so it gets the plain one; the unit tests link the sanitized one.
sanitize: $(BUILD)/$(SONAME) test-env
	AVGFS_LIBRARY=$(abspath $<) AVGFS_SANITIZED=1 CK_TIMEOUT_MULTIPLIER=5 $(MAKE) BUILD=$(BUILD)/sanitize TEST_ENV=$(TEST_ENV) CC=clang \
		CFLAGS='$(SANITIZE_CFLAGS)' unit loaders
