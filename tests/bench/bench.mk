# For example: make bench BENCH_ARGS='--runs 3 safetensors.warm_4 "zarr.*"'. BENCH_ARGS=--help says more.
BENCH_DATA ?= build/bench-data

.PHONY: bench
bench: $(BUILD)/avgfs $(BUILD)/$(SONAME) $(BUILD)/ceiling $(BUILD)/stream.so test-env
	AVGFS=$(abspath $<) AVGFS_LIBRARY=$(abspath $(BUILD)/$(SONAME)) PYTHONPATH=tests/support:src/python \
		$(PYTHON) tests/bench/main.py --ceiling $(BUILD)/ceiling --data $(BENCH_DATA) $(BENCH_ARGS)

$(BUILD)/ceiling: $(BUILD)/tests/bench/ceiling.o $(BUILD)/src/front/fuse/channel.o
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(FUSE_LIBS) -pthread

$(BUILD)/stream.so: $(BUILD)/tests/bench/stream.o
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -o $@ $^

-include $(BUILD)/tests/bench/ceiling.d

# Built with the tests, so that it cannot rot between benchmarks.
test: $(BUILD)/ceiling $(BUILD)/stream.so
