VERSION := 0.1.0
BUILD ?= build
CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config
# FUSE=0 builds everything but mounting, and needs no libfuse.
FUSE ?= 1
NO_FUSE := $(filter 0,$(FUSE))

CORE_PACKAGES := libcjson libzip liblz4 blosc libzstd zlib libisal yaml-0.1 libpcre2-8 liblzma
# One set of objects makes the program and the library. Exhausted memory unwinds the stack (arena.c), and thread-local
# variables must need no allocation, since a signal handler reads one.
SHARED_CFLAGS := -fPIC -fvisibility=hidden -fexceptions -ftls-model=initial-exec
# Contraction would fuse a multiply and an add, and so change the bits of an average.
AVGFS_CFLAGS = -std=c11 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -DAVGFS_VERSION='"$(VERSION)"' -Isrc -Iinclude \
	-pthread $(SHARED_CFLAGS) -ffp-contract=off -Wall -Wextra -Wshadow $(if $(WERROR),-Werror) \
	$(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --silence-errors --cflags $(CORE_PACKAGES) $(if $(NO_FUSE),,fuse3)))
CORE_LIBS = $(shell $(PKG_CONFIG) --libs $(CORE_PACKAGES)) -lbz2 -lm -pthread
FUSE_LIBS = $(if $(NO_FUSE),,$(shell $(PKG_CONFIG) --libs fuse3))

SOURCES := $(sort $(shell find src -name '*.c'))
PROGRAM_SOURCES := $(filter src/front/cli/% src/front/fuse/%,$(SOURCES))
CORE_SOURCES := $(filter-out $(PROGRAM_SOURCES),$(SOURCES))
LEFT_OUT := $(patsubst %,src/front/fuse/%.c,$(if $(NO_FUSE),channel daemon filesystem pages,absent))
CORE := $(BUILD)/libavgfs.a
SONAME := libavgfs.so.0

.PHONY: all clean
all: $(BUILD)/avgfs $(BUILD)/$(SONAME)

# It is never unloaded, since a host may have noted its signal handler as the one to call next.
$(BUILD)/$(SONAME): $(CORE_SOURCES:%.c=$(BUILD)/%.o)
	@echo "  LINK $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(SONAME),-z,nodelete -o $@ $^ $(CORE_LIBS)

$(BUILD)/avgfs: $(patsubst %.c,$(BUILD)/%.o,$(filter-out $(LEFT_OUT),$(PROGRAM_SOURCES))) $(CORE) $(BUILD)/fuse-$(FUSE)
	@echo "  LINK $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o %.a,$^) $(FUSE_LIBS) $(CORE_LIBS)

# Changing FUSE links the program again.
$(BUILD)/fuse-$(FUSE):
	@mkdir -p $(@D)
	@rm -f $(BUILD)/fuse-*
	@touch $@

# Appending keeps objects of one name from different folders.
$(CORE): $(CORE_SOURCES:%.c=$(BUILD)/%.o)
	@rm -f $@
	@$(AR) qcs $@ $^

$(BUILD)/%.o: %.c Makefile
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(CC) $(AVGFS_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c -o $@ $<

# The assembler includes it, which no dependency file records.
$(BUILD)/src/flow/view/check_html.o: src/flow/view/report.css

clean:
	rm -rf $(BUILD)

-include $(SOURCES:%.c=$(BUILD)/%.d)
include $(wildcard tests/*.mk tests/*/*.mk .packaging/*.mk)
