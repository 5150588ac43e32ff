FUZZ_TARGETS ?= safetensors gguf flax orbax pickle torch zip tar zarr dcp deepspeed fsdp numpy decode yaml mergekit recipe path
FUZZ_SECONDS ?= 300
FUZZ_RUNS ?= 3000
FUZZ_SOURCES := $(wildcard tests/fuzz/*.c)
# The fuzzer shares the objects of `make sanitize`.
SANITIZE_CFLAGS += -fsanitize=fuzzer-no-link
FUZZ_MAKE = $(MAKE) BUILD=$(BUILD)/sanitize TEST_ENV=$(TEST_ENV) CC=clang CFLAGS='$(SANITIZE_CFLAGS)' \
	$(FUZZ_TARGETS:%=fuzz-target-%)

.PHONY: fuzz fuzz-quick fuzz-seeds

# What it learns stays in the corpus, for the next run. For example: make -j2 fuzz FUZZ_TARGETS='zip tar'.
fuzz: test-env
	@+$(FUZZ_MAKE) FUZZ_FLAGS='-max_total_time=$(FUZZ_SECONDS) $(BUILD)/sanitize/fuzz/corpus/$$*'

fuzz-quick: test-env
	@+$(FUZZ_MAKE) FUZZ_FLAGS='-seed=1 -runs=$(FUZZ_RUNS)'

$(BUILD)/fuzzer: $(FUZZ_SOURCES:%.c=$(BUILD)/%.o) $(CORE_SOURCES:%.c=$(BUILD)/%.o)
	@$(CC) $(CFLAGS) -fsanitize=fuzzer $(LDFLAGS) -o $@ $^ $(CORE_LIBS)
-include $(FUZZ_SOURCES:%.c=$(BUILD)/%.d)

fuzz-seeds:
	@rm -rf $(BUILD)/fuzz/seeds
	@PYTHONPATH=tests/support $(PYTHON) tests/fuzz/seeds.py $(BUILD)/fuzz/seeds

fuzz-target-%: $(BUILD)/fuzzer fuzz-seeds
	@mkdir -p $(BUILD)/fuzz/corpus/$*
	@tests/fuzz/run $< $(BUILD)/fuzz $* $(FUZZ_FLAGS)
