workspace(name = "jax_moe_offload")

# Bazel 6 has these rules built in, yet its own tools load them from two repositories that it would download.
[local_repository(
    name = name,
    path = "ffi/tests/bazel/" + name,
) for name in ("rules_cc", "rules_java")]
