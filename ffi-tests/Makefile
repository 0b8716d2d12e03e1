# Builds and runs the C tests against the library in LIBDIR. TESTS=WORD runs those whose name contains WORD.
LIBDIR ?= ../target/release
BUILD ?= $(LIBDIR)/ffi-tests

WARNINGS := -Wall -Wextra -Werror -pedantic
COMPILE := $(CC) -std=c11 -D_GNU_SOURCE $(WARNINGS) -g -pthread -I../include -Isupport $(CFLAGS)
LINK := -L$(LIBDIR) -lonnxifi -Wl,-rpath,$(abspath $(LIBDIR))
HEADERS := $(wildcard ../include/*.h ../include/foxi/*.h support/*.h)
objects = $(patsubst %.c,$(BUILD)/objects/%.o,$(1))
SUPPORT := $(call objects,support/harness.c support/model.c support/tensors.c)
PROGRAMS := $(BUILD)/contract $(BUILD)/unload $(BUILD)/header

.PHONY: test
test: $(PROGRAMS)
	@ONNXIFI_LIBRARY=$(abspath $(LIBDIR))/libonnxifi.so TESTS='$(TESTS)' ./run.sh $(PROGRAMS)

$(BUILD)/contract: $(call objects,$(wildcard contract/*.c) support/host.c support/gpu.c) $(SUPPORT)
	$(COMPILE) $^ -o $@ $(LINK) -ldl

# Not linked against the library, so that its dlclose gives up the only reference.
$(BUILD)/unload: $(call objects,unload.c) $(SUPPORT)
	$(COMPILE) $^ -o $@ -ldl

$(BUILD)/header: header.cpp $(call objects,support/harness.c) $(HEADERS)
	$(CC) -std=c99 $(WARNINGS) -fsyntax-only -I../include -x c ../include/foxi/onnxifi_ext.h
	$(CXX) -std=c++11 $(WARNINGS) -I../include -Isupport $(filter-out %.h,$^) -o $@ $(LINK)

$(BUILD)/objects/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	@$(COMPILE) -c $< -o $@
