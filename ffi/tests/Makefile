# Builds and runs the native core's tests, on the CPU backend and without Python.
#
#   make -C ffi/tests [SANITIZE=thread] [ONLY=part_of_a_name] [CXX=...] [RUNNER=emulator] [BUILD_DIR=...]
BUILD_DIR ?= ../../build
comma := ,
machine := $(shell $(CXX) -dumpmachine)
out := $(BUILD_DIR)/tests-$(machine)-$(or $(subst $(comma),-,$(SANITIZE)),plain)

folders := base formats protocol workers store pool cpu testing tests
sources := $(patsubst ../%,%,$(wildcard $(folders:%=../%/*.cc)))
objects := $(sources:%.cc=$(out)/%.o)

# The floating-point and tier flags are those of ../CMakeLists.txt.
flags := -std=c++20 -pthread -I.. -ffp-contract=off -fno-trapping-math -Wall -Wno-maybe-uninitialized
ifdef SANITIZE
flags += -g1 -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
export TSAN_OPTIONS := halt_on_error=1 $(TSAN_OPTIONS)
# GCC's sanitizers cannot place their shadow memory under the wider address randomisation of recent kernels.
RUNNER ?= $(shell setarch -R true 2>/dev/null && echo setarch -R)
endif
# Compiling takes longer than testing, so only the kernels are optimised, to be tested as they ship.
tuning := -O0 -include $(out)/standard.h
$(out)/cpu/tier_%.o: private tuning := $(if $(SANITIZE),-O0,-O3)
ifneq ($(filter x86_64%,$(machine)),)
$(out)/cpu/tier_avx2.o: private flags += -mavx2 -mfma -mf16c
$(out)/cpu/tier_avx512.o $(out)/cpu/tier_vnni.o: private flags += -mavx512bw -mfma -mf16c -Wno-uninitialized
$(out)/cpu/tier_vnni.o: private flags += -mavx512vnni
else ifneq ($(filter aarch64%,$(machine)),)
$(out)/cpu/tier_dotprod.o: private flags += -march=armv8.2-a+dotprod
endif

.PHONY: run build
run: $(out)/native_tests
	$(RUNNER) $< $(ONLY)

build: $(out)/native_tests

$(out)/native_tests: $(objects)
	@$(CXX) $(flags) $^ -o $@

$(out)/%.o: ../%.cc $(out)/standard.h.gch
	@echo "compiling $*.cc" && mkdir -p $(@D)
	@$(CXX) $(flags) $(tuning) -MMD -MP -c $< -o $@

# Most of a file's compile time goes on the standard headers.
$(out)/standard.h.gch: Makefile
	@mkdir -p $(@D) && printf '#include <%s>\n' algorithm chrono cmath condition_variable deque functional future list map \
	  memory mutex random span sstream thread unordered_map vector > $(out)/standard.h
	@$(CXX) $(flags) -O0 -x c++-header $(out)/standard.h -o $@

-include $(objects:.o=.d)
