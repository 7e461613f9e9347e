// The experts' kernels, as a pool on the GPU launches them.
#include "cuda/dense.h"
#include "cuda/streams.h"
#include "kernel_tests/device_arrays.h"
#include "pool/pool.h"
#include "protocol/scratch.h"
#include "testing/faulty_backend.h"

namespace jmo::test {
namespace {

constexpr int kExperts = 4, kTopK = 3;

// One layer, of which the first expert is resident.
struct GpuRig {
  GpuRig(const Packing& packing, int hidden, int width, Misses misses, bool int8 = false, int pins = -1)
      : shape{kExperts,
              hidden,
              width,
              bool(packing.format.tiled),
              packing.format.tiled ? DType::kFloat32 : packing.format.dtype(),
              int8,
              true} {
    constexpr int kSwaps = 4, kStaging = 2;
    constexpr Seconds kLimit(60);
    faults->pins_until_refusal = pins;
    const auto backend = make_faulty_backend(make_cuda_backend(0), faults);
    pool = std::make_unique<Pool>(std::make_unique<Runtime>(backend, 2, "", kLimit), shape,
                                  PoolOptions{misses, {.timeout = kLimit}});
    const Kind kind = shape.kind(kExperts, width, packing.format, packing.format, packing.format);
    const size_t bytes = kind.record_bytes();
    pool->set_layers({kind}, kExperts, std::vector{bytes});
    for (int slot = 0; slot <= kSwaps; ++slot) pool->add_slots(0, {a.of(DType::kByte, bytes), bytes});
    for (int slot = 0; slot < kStaging; ++slot) pool->add_staging({a.of(DType::kByte, bytes), bytes});
    const std::vector<char> data = modest_bytes(4 * hidden * width, 0x10);
    const auto part = [&](int rows, int columns) {
      const auto [code_rows, row_length] = shape.tiled ? packing.code_shape(rows, columns) : std::array{rows, columns};
      const int64_t start = reinterpret_cast<int64_t>(data.data());
      const Tensor weights{
          shape.tiled ? DType::kByte : shape.dtype, code_rows, row_length, row_length, 1, nullptr, start};
      return PartSource{packing, weights, Tensor{DType::kFloat32, 1, rows, rows, 1, nullptr, start}};
    };
    for (int e = 0; e < kExperts; ++e)
      pool->add_expert(e, ExpertSource{part(width, hidden), part(width, hidden), part(hidden, width)});
    pool->admit(0), pool->seal({}), pool->reserve(std::vector{kSwaps}), pool->start(), pool->advance();
  }
  ~GpuRig() {
    faults->hold_workers = false;
    pool->close();
  }

  Call call(int tokens, DType dtype, bool backward = false) {
    std::vector<int32_t> ids(tokens * kTopK);
    for (size_t c = 0; c < ids.size(); ++c) ids[c] = c % kExperts;
    return {.tokens = tokens,
            .top_k = kTopK,
            .x_dtype = dtype,
            .y_dtype = dtype,
            .x = a.of(dtype, tokens * shape.hidden),
            .ids = a.integers(ids),
            .weights = a.floats(ids.size()),
            .layer = a.integers({0}),
            .y = a.of(dtype, tokens * shape.hidden),
            .routes = a.copy_of(std::vector<Route>(ids.size())),
            .scratch = a.of(DType::kByte, Scratch(shape, tokens, kTopK, backward, nullptr).bytes),
            .stream = a.stream,
            .dy = backward ? a.of(dtype, tokens * shape.hidden) : nullptr,
            .weight_grads = backward ? a.floats(ids.size()) : nullptr};
  }

  // Returns y.
  std::vector<char> run(const Call& call) {
    call.tokens <= kExactTokens && !call.dy ? pool->run_captured(call) : pool->run_hosted(call);
    a.finish(), pool->check();
    std::vector<char> y(call.tokens * shape.hidden * size_of(call.y_dtype));
    check(cudaMemcpy(y.data(), call.y, y.size(), cudaMemcpyDefault), "a copy");
    return y;
  }

  DeviceArrays a;
  const Shape shape;
  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
  std::unique_ptr<Pool> pool;
};

Packing gguf(const char* name) { return Packing::named(name, 0, DType::kFloat32, false); }

TEST(experts_of_floats) {
  for (const DType dtype : kFloatTypes) {
    GpuRig rig(Packing::plain(dtype), 150, 70, Misses::kUpload);
    for (const int tokens : {1, 3, 20, 70}) rig.run(rig.call(tokens, dtype));
    rig.run(rig.call(3, dtype, true));
  }
}

TEST(experts_in_tiles) {
  with_each_profile([] {
    for (const auto& [name, int8] : {std::pair{"q4_k", true}, {"iq3_s", true}, {"q8_0", false}}) {
      GpuRig rig(gguf(name), int8 ? 2304 : 288, int8 ? 256 : 96, Misses::kUpload, int8);
      for (const int tokens : {1, 3, kExactTokens}) rig.run(rig.call(tokens, DType::kFloat32));
      if (int8) continue;
      for (const DType dtype : kHalves) rig.run(rig.call(70, dtype));
      rig.run(rig.call(3, DType::kFloat32, true));
    }
  });
}

// Under the small card's watchdog, calls whose workers are held take over or, with part of the store unpinned, wait at
// the gate.
TEST(experts_with_the_workers) {
  with_each_profile([] {
    for (const int pins : {-1, 4}) {
      GpuRig rig(gguf("q4_0"), 288, 96, Misses::kCpu, true, pins);
      for (const int tokens : {20, 260}) rig.run(rig.call(tokens, DType::kFloat32));
      const Call call = rig.call(2, DType::kFloat32);
      const std::vector<char> expected = rig.run(call);
      rig.faults->hold_workers = true;
      const std::jthread release([&] { std::this_thread::sleep_for(Seconds(1)), rig.faults->hold_workers = false; });
      CHECK(rig.run(call) == expected, pins);
    }
  });
}

TEST(routers_alone_and_in_a_call) {
  GpuRig rig(Packing::plain(DType::kBFloat16), 64, 64, Misses::kAuto);
  DeviceArrays& a = rig.a;
  for (const int columns : {4, 200, 500, 1000}) {
    for (const TopK::Scoring scoring : {TopK::kSoftmaxOfChosen, TopK::kSigmoid}) {
      Call call = rig.call(9, DType::kBFloat16);
      const TopK routing{call.tokens,
                         columns,
                         columns,
                         kTopK,
                         a.floats(call.tokens * columns),
                         const_cast<int32_t*>(call.ids),
                         const_cast<float*>(call.weights),
                         scoring};
      const Prologue prologue{{2, 300, 600, {}, false, DType::kFloat32, a.floats(2 * 600), a.floats(2 * 300)}, routing};
      launch_top_k(routing, a.stream);
      call.prologue = &prologue;
      rig.run(call);
    }
  }
}

TEST(routers_with_groups_biases_forced_choices_and_tables) {
  constexpr int kTokens = 9, kColumns = 200, kStride = kColumns + 3, kChoices = kTokens * kTopK;
  GpuRig rig(Packing::plain(DType::kBFloat16), 64, 64, Misses::kAuto);
  DeviceArrays& a = rig.a;
  std::vector<int32_t> forced(kChoices, TopK::kOwnChoice), table(kChoices, kColumns - 1);
  forced[0] = -1, forced[1] = table[2] = 1;
  for (const TopK::Scoring scoring : {TopK::kSoftmax, TopK::kRootOfSoftplus}) {
    Call call = rig.call(kTokens, DType::kBFloat16);
    const TopK routing{.rows = kTokens,
                       .columns = kColumns,
                       .stride = kStride,
                       .k = kTopK,
                       .logits = a.floats(kTokens * kStride),
                       .ids = const_cast<int32_t*>(call.ids),
                       .weights = const_cast<float*>(call.weights),
                       .scoring = scoring,
                       .groups = 8,
                       .top_groups = 3,
                       .choice_bias = a.floats(kColumns),
                       .expert_scales = a.floats(kColumns),
                       .choices = a.integers(forced),
                       .choices_stride = kTopK,
                       .looked_up = scoring == TopK::kRootOfSoftplus ? a.integers(table) : nullptr};
    const Prologue prologue{{}, routing};
    launch_top_k(routing, a.stream);
    call.prologue = &prologue;
    rig.run(call);
  }
}

TEST(rows_of_ngrams) {
  constexpr int kRows = 9, kColumns = 25;
  const std::vector<char> data = modest_bytes(kRows * kColumns * sizeof(float));
  const Tensor part{DType::kFloat32, kRows, kColumns, kColumns, 1, nullptr, reinterpret_cast<int64_t>(data.data())};
  with_each_profile([&] {
    GpuRig rig(Packing::plain(DType::kBFloat16), 64, 64, Misses::kAuto);
    const int index = rig.pool->add_table({{3, 5}, {kRows}, {0}, {part}, std::nullopt, kColumns, 1}).value();
    const NgramRows rows{rig.pool->runtime().lookup(index), 3, DType::kBFloat16, rig.a.integers({1, 2, 3, 4, 5, 6}),
                         rig.a.of(DType::kBFloat16, 3 * kColumns)};
    launch_ngram_rows(rows, rig.pool->view(), rig.a.stream);
    rig.a.finish(), rig.pool->check();
  });
}

}  // namespace
}  // namespace jmo::test
