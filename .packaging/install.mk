PREFIX ?= /usr/local
INSTALL ?= install
INSTALL_ROOT = $(DESTDIR)$(PREFIX)

# The scripts live beside the Python package, where they find it, and bin holds links to them.
SCRIPTS := $(notdir $(filter-out %.service,$(wildcard mount-scripts/avgfs-*)))
PACKAGE_FILES = $(shell cd src/python && find avgfs -name __pycache__ -prune -o -xtype f -print)
MANUALS := $(wildcard man/*.[1-8])
# Scripts without a page of their own share one.
DROP_INS := $(filter-out $(MANUALS:man/%.1=%),$(SCRIPTS))
DOCUMENTS := $(wildcard README.md CHANGELOG.md docs/*.md docs/example/*.py docs/example/*.c)
# Once installed, those are for man to find.
UNLINK_MANUALS := s,\[([^]]*)\]\((\.\./)?man/[^)]*\),\1,g
UNIT := avgfs-follow@.service
UNIT_FOLDERS := lib/systemd/system share/systemd/user
COMPLETIONS := share/bash-completion/completions

manual_path = share/man/man$(subst .,,$(suffix $1))/$(notdir $1)
INSTALLED_FILES = bin/avgfs $(SCRIPTS:%=bin/%) $(COMPLETIONS)/avgfs $(UNIT_FOLDERS:%=%/$(UNIT)) \
	lib/$(SONAME) lib/libavgfs.so lib/pkgconfig/avgfs.pc include/avgfs.h \
	$(foreach page,$(MANUALS) $(DROP_INS:=.1),$(call manual_path,$(page)))

.PHONY: install uninstall dist deb

install: $(BUILD)/avgfs $(BUILD)/$(SONAME)
	@echo "  INSTALL $(INSTALL_ROOT)"
	@$(INSTALL) -D -m 755 $< "$(INSTALL_ROOT)/bin/avgfs"
	@$(INSTALL) -D -m 644 -t "$(INSTALL_ROOT)/lib" $(BUILD)/$(SONAME)
	@ln -sf $(SONAME) "$(INSTALL_ROOT)/lib/libavgfs.so"
	@$(INSTALL) -D -m 644 -t "$(INSTALL_ROOT)/include" include/avgfs.h
	@sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' .packaging/avgfs.pc.in | \
		$(INSTALL) -D -m 644 /dev/stdin "$(INSTALL_ROOT)/lib/pkgconfig/avgfs.pc"
	@$(INSTALL) -D -m 755 -t "$(INSTALL_ROOT)/share/avgfs" $(SCRIPTS:%=mount-scripts/%)
	@$(INSTALL) -m 644 -t "$(INSTALL_ROOT)/share/avgfs" mount-scripts/*.example
	@rm -rf "$(INSTALL_ROOT)/share/avgfs/avgfs"
	@for file in $(PACKAGE_FILES); do $(INSTALL) -D -m 644 src/python/$$file "$(INSTALL_ROOT)/share/avgfs/$$file" || exit; done
	@ln -s ../../../lib/$(SONAME) "$(INSTALL_ROOT)/share/avgfs/avgfs"
	@$(INSTALL) -D -m 755 -t "$(INSTALL_ROOT)/share/avgfs/slurm" mount-scripts/slurm/*
	@ln -sf $(SCRIPTS:%=../share/avgfs/%) "$(INSTALL_ROOT)/bin"
	@$(foreach page,$(MANUALS),$(INSTALL) -D -m 644 $(page) "$(INSTALL_ROOT)/$(call manual_path,$(page))" &&) true
	@for name in $(DROP_INS); do ln -sf avgfs-drop-ins.1 "$(INSTALL_ROOT)/share/man/man1/$$name.1" || exit; done
	@for page in $(DOCUMENTS); do \
		sed -E '$(UNLINK_MANUALS)' $$page | $(INSTALL) -D -m 644 /dev/stdin "$(INSTALL_ROOT)/share/doc/avgfs/$$page" || exit; \
	done
	@$(INSTALL) -m 644 -t "$(INSTALL_ROOT)/share/doc/avgfs/docs" docs/*.png
	@$(INSTALL) -D -m 644 .packaging/completion.bash "$(INSTALL_ROOT)/$(COMPLETIONS)/avgfs"
	@for folder in $(UNIT_FOLDERS); do \
		sed 's|/usr/bin/avgfs|$(PREFIX)/bin/avgfs|' mount-scripts/$(UNIT) | \
			$(INSTALL) -D -m 644 /dev/stdin "$(INSTALL_ROOT)/$$folder/$(UNIT)" || exit; \
	done

uninstall:
	@echo "  UNINSTALL $(INSTALL_ROOT)"
	@rm -f $(foreach file,$(INSTALLED_FILES),"$(INSTALL_ROOT)/$(file)")
	@rm -rf "$(INSTALL_ROOT)/share/avgfs" "$(INSTALL_ROOT)/share/doc/avgfs"

# Of the last commit, so that no stray file is released.
dist:
	@mkdir -p $(BUILD)
	git archive --prefix=avgfs-$(VERSION)/ -o $(BUILD)/avgfs-$(VERSION).tar.gz HEAD

DEB_FOLDER ?= $(BUILD)

deb: $(BUILD)/avgfs $(BUILD)/$(SONAME)
	@rm -rf "$(DEB_FOLDER)/deb"
	@$(MAKE) --no-print-directory $(^:%=--old-file=%) install PREFIX=/usr DESTDIR="$(DEB_FOLDER)/deb/debian/avgfs"
	@.packaging/make-deb "$(DEB_FOLDER)/deb" $(VERSION)

deps: $(if $(filter deb,$(MAKECMDGOALS)),deb-deps)

.PHONY: deb-deps
deb-deps:
	@tests/env/install-packages .packaging/apt-deb.txt
