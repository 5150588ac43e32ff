.PHONY: wheel

# With a compiler and flags of its own, so nothing of this make reaches it.
wheel:
	@env -u MAKEFLAGS -u MFLAGS python3 .packaging/make_wheel.py $(BUILD)
