# Checks the NEON kernel against plain C on any machine, with a cross compiler and an emulator.
NEON_CC ?= aarch64-linux-gnu-gcc
NEON_RUN ?= qemu-aarch64
NEON_SOURCES := tests/core/neon.c $(wildcard src/core/kernel/*.c src/core/base/*.c)

.PHONY: neon
neon: $(BUILD)/neon
	$(NEON_RUN) $<

$(BUILD)/neon: $(NEON_SOURCES) $(wildcard src/core/kernel/*.h tests/core/*.h tests/support/*.h)
	@mkdir -p $(@D)
	@echo "  CC $@"
	@$(NEON_CC) $(AVGFS_CFLAGS) -O2 -static -o $@ $(NEON_SOURCES) -lm
