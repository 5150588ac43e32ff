# For example: make bench BENCH_ARGS='--runs 3 safetensors.warm_4 "zarr.*"'. BENCH_ARGS=--help says more.
BENCH_DATA ?= build/bench-data

.PHONY: bench
bench: $(BUILD)/avgfs $(BUILD)/ceiling test-env
	AVGFS=$(abspath $<) PYTHONPATH=tests/support $(PYTHON) tests/bench/main.py \
		--ceiling $(BUILD)/ceiling --data $(BENCH_DATA) $(BENCH_ARGS)

$(BUILD)/ceiling: $(BUILD)/tests/bench/ceiling.o $(BUILD)/src/front/fuse/channel.o
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(FUSE_LIBS) -pthread

-include $(BUILD)/tests/bench/ceiling.d

# Built with the tests, so that it cannot rot between benchmarks.
test: $(BUILD)/ceiling
