# The native core on the CPU backend, and its tests. ffi/CMakeLists.txt builds the Python module and the CUDA code.

# Equal bits everywhere need every fused multiply-add to be one that the source spells out.
COPTS = [
    "-std=c++20",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-Wno-maybe-uninitialized",
    "-Wno-sign-compare",
]

FOLDERS = [
    "base",
    "formats",
    "protocol",
    "workers",
    "store",
    "pool",
    "cpu",
]

AVX512 = [
    "-mavx512bw",
    "-mfma",
    "-mf16c",
    "-Wno-uninitialized",
]

# Each tier is a library of its own, so that only it is compiled for its instructions. The tiers are always optimised,
# so that the kernels are tested as they ship.
TIERS = {
    "avx2": [
        "-mavx2",
        "-mfma",
        "-mf16c",
    ],
    "avx512": AVX512,
    "vnni": AVX512 + ["-mavx512vnni"],
    "portable": [],
    "dotprod": [],
}

config_setting(
    name = "aarch64",
    values = {"cpu": "aarch64"},
)

config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

cc_library(
    name = "headers",
    hdrs = glob(["ffi/%s/*.h" % folder for folder in FOLDERS]),
    includes = ["ffi"],
)

[cc_library(
    name = "tier_" + tier,
    srcs = ["ffi/cpu/tier_%s.cc" % tier],
    copts = COPTS + ["-O3"] + select({
        ":x86_64": flags,
        ":aarch64": ["-march=armv8.2-a+dotprod"] if tier == "dotprod" else [],
        "//conditions:default": [],
    }),
    deps = [":headers"],
) for tier, flags in TIERS.items()]

cc_library(
    name = "core",
    srcs = glob(
        ["ffi/%s/*.cc" % folder for folder in FOLDERS],
        exclude = ["ffi/cpu/tier_*.cc"],
    ),
    copts = COPTS,
    linkopts = ["-pthread"],
    visibility = ["//visibility:public"],
    deps = [":headers"] + [":tier_" + tier for tier in TIERS],
)

cc_test(
    name = "native_tests",
    size = "medium",
    srcs = glob([
        "ffi/testing/*",
        "ffi/tests/*.cc",
        "ffi/tests/*.h",
    ]),
    copts = COPTS,
    linkstatic = True,
    deps = [":core"],
)
