// The private module jax_moe_offload.native._native. It converts arguments and holds no logic.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cpu/bandwidth.h"
#include "cpu/tiers.h"
#include "formats/quantize.h"
#include "handlers/handlers.h"
#include "pool/registry.h"
#include "protocol/scratch.h"
#include "python/device_profile.h"
#include "store/record_cache.h"
#include "testing/faulty_backend.h"
#include "workers/dense.h"
#include "xla/ffi/api/c_api.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace jmo {
namespace {

using NoGil = nb::call_guard<nb::gil_scoped_release>;

// Python holds only the id, so that closing frees the pool whoever still refers to it.
struct PoolId {
  int64_t id;
  std::shared_ptr<Pool> operator->() const { return find_pool(id); }
};

// Native threads drop the last reference to what these hold, so Python must not own it.
template <class T>
struct Shared {
  std::shared_ptr<T> pointer;
};

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values) {
  auto* owned = new std::vector<T>(std::move(values));
  const nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {owned->data(), {owned->size()}, owner};
}

std::vector<std::tuple<int, int, std::string>> to_tuples(const std::vector<Outcome>& outcomes) {
  std::vector<std::tuple<int, int, std::string>> tuples;
  for (const auto& [move, failure] : outcomes) tuples.emplace_back(move.incoming, move.outgoing, failure);
  return tuples;
}

using Extent = std::pair<uintptr_t, size_t>;
Range to_range(Extent extent) { return {reinterpret_cast<char*>(extent.first), extent.second}; }

std::vector<Range> to_ranges(const std::vector<Extent>& extents) {
  std::vector<Range> ranges;
  std::ranges::transform(extents, std::back_inserter(ranges), to_range);
  return ranges;
}

nb::dict to_capsules(const Handlers& handlers) {
  nb::dict capsules;
  for (const auto& [name, handler] : handlers) capsules[name.c_str()] = nb::capsule(handler);
  return capsules;
}

void bind_shapes(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("uint8", DType::kByte);
  nb::class_<NamedPacking>(m, "NamedPacking")
      .def_ro("name", &NamedPacking::name)
      .def_prop_ro("is_blocked", [](const NamedPacking& p) { return p.order == CodeOrder::kBlocks; })
      .def_prop_ro("is_grouped", [](const NamedPacking& p) { return p.is_grouped(); })
      .def_prop_ro("gguf_number", [](const NamedPacking& p) { return p.gguf.number; })
      .def_prop_ro("block_columns", [](const NamedPacking& p) { return p.gguf.columns; })
      .def_prop_ro("block_bytes", [](const NamedPacking& p) { return p.gguf.bytes; });
  m.def("packings", [] {
    std::vector<NamedPacking> all;
    for (int index = 0; index < kPackings; ++index) all.push_back(packing_at(index));
    return all;
  });
  nb::class_<Packing>(m, "Packing")
      .def(nb::new_(&Packing::named))
      .def_static("plain", &Packing::plain)
      .def_prop_ro("format", [](const Packing& p) { return load<int32_t>(&p.format); })
      .def_prop_ro("row_step", &Packing::row_step)
      .def_prop_ro("column_step", &Packing::column_step)
      .def("code_shape", &Packing::code_shape)
      .def("scale_shape", &Packing::scale_shape)
      .def("nbytes",
           [](const Packing& p, int rows, int columns) { return Matrix{p.format, rows, columns}.bytes(rows); })
      .def(
          "dequantize",
          [](const Packing& p, int rows, int columns, uintptr_t from, uintptr_t to) {
            dequantize({p.format, rows, columns, reinterpret_cast<const char*>(from)}, reinterpret_cast<float*>(to));
          },
          NoGil());
  nb::enum_<Activation::Function>(m, "Function")
      .value("sigmoid", Activation::Function::kSigmoid)
      .value("relu", Activation::Function::kRelu)
      .value("relu2", Activation::Function::kSquaredRelu)
      .value("gelu_exact", Activation::Function::kGelu)
      .value("soft_capped", Activation::Function::kSoftCapped);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<float, float, float, float, Activation::Function, bool, float, float>());
  nb::class_<Kind>(m, "Kind").def("offset", [](const Kind& kind, int part) { return kind.offset[part]; });
  nb::class_<Shape>(m, "Shape")
      .def(nb::init<int, int, int, bool, DType, bool, bool, Activation>())
      .def("kind", [](const Shape& s, int experts, int width, const Packing& gate, const Packing& up,
                      const Packing& down) { return s.kind(experts, width, gate.format, up.format, down.format); })
      .def("scratch_bytes", [](const Shape& s, int tokens, int top_k, bool backward) {
        return Scratch(s, tokens, top_k, backward, {}).bytes;
      });
  nb::class_<Shared<File>>(m, "File").def(
      "__init__",
      [](Shared<File>* self, const std::string& path, bool cached) {
        new (self) Shared<File>{std::make_shared<File>(path, cached)};
      },
      "path"_a, "cached"_a = true);
  nb::class_<Tensor>(m, "Tensor")
      .def(
          "__init__",
          [](Tensor* self, DType dtype, int rows, int columns, int64_t row_stride, int64_t column_stride,
             Shared<File>* file, int64_t start) {
            new (self) Tensor{dtype, rows, columns, row_stride, column_stride, file ? file->pointer : nullptr, start};
          },
          "dtype"_a, "rows"_a, "columns"_a, "row_stride"_a, "column_stride"_a, "file"_a.none(), "start"_a);
  using Optional = std::optional<Tensor>;
  nb::class_<PartSource>(m, "PartSource")
      .def(nb::init<Packing, Tensor, Optional, Optional, Optional, Optional>(), "packing"_a, "weights"_a,
           "bias"_a.none(), "scales"_a.none(), "zeros"_a.none(), "factor"_a.none())
      .def(
          "write",
          [](const PartSource& s, int rows, int columns, int padded_rows, int padded_columns, uintptr_t to) {
            s.write(rows, columns, {s.packing.format, padded_rows, padded_columns, reinterpret_cast<const char*>(to)});
          },
          NoGil());
  m.def(
      "pack_record",
      [](const Shape& shape, const Kind& kind, const ExpertSource& source, uintptr_t to) {
        pack_record(shape, kind, source, reinterpret_cast<char*>(to));
      },
      NoGil());
  using Numbers = std::vector<int64_t>;
  nb::class_<NgramTable>(m, "NgramTable")
      .def(nb::init<Numbers, Numbers, Numbers, std::vector<Tensor>, std::optional<Packing>, int, float>(),
           "multipliers"_a, "sizes"_a, "offsets"_a, "parts"_a, "blocks"_a.none(), "columns"_a, "scale"_a)
      .def(
          "look_up",
          [](const NgramTable& table, uintptr_t ngrams, int count, uintptr_t to) {
            table.look_up(reinterpret_cast<const int32_t*>(ngrams), count, DType::kFloat32,
                          reinterpret_cast<void*>(to));
          },
          NoGil());
  m.def(
      "quantize",
      [](const Tensor& tensor, int bits, uintptr_t codes, uintptr_t scales) {
        return quantize(tensor, bits, reinterpret_cast<uint8_t*>(codes), reinterpret_cast<uint16_t*>(scales));
      },
      NoGil());
}

void bind_backends(nb::module_& m) {
  nb::class_<Shared<Backend>>(m, "Backend");
  m.def("cpu_backend", [] { return Shared<Backend>{make_cpu_backend()}; });
  m.def("cuda_backend", [](int device) { return Shared<Backend>{make_cuda_backend(device)}; }, NoGil());
  m.def("cuda_bus_id", cuda_bus_id, NoGil());
  m.def("free_device_bytes", [](const Shared<Backend>& backend) { return backend.pointer->free_bytes(); }, NoGil());
  nb::class_<Shared<char>>(m, "Allocation")
      .def(
          "__init__",
          [](Shared<char>* self, const Shared<Backend>& backend, size_t bytes) {
            new (self) Shared<char>{backend.pointer->allocate(bytes)};
          },
          NoGil())
      .def_prop_ro("address", [](const Shared<char>& self) { return reinterpret_cast<uintptr_t>(self.pointer.get()); })
      .def("free", [](Shared<char>& self) { self.pointer.reset(); }, NoGil());
  m.def("cpu_tiers", available_tiers);
  m.def(
      "measure_bandwidths",
      [](const Shared<Backend>& backend, int threads, size_t bytes) {
        const auto [memory, pcie, together] = measure_bandwidths(*backend.pointer, threads, bytes);
        return std::tuple(memory, pcie, together);
      },
      NoGil());
  m.def("measure_disk", [](const Shared<File>& file) { return measure_disk(*file.pointer); }, NoGil());

  auto faults = nb::class_<Shared<Faults>>(m, "Faults");
  faults.def("__init__", [](Shared<Faults>* self) { new (self) Shared<Faults>{std::make_shared<Faults>()}; })
      .def("wrap", [](const Shared<Faults>& self, const Shared<Backend>& real) {
        return Shared<Backend>{make_faulty_backend(real.pointer, self.pointer)};
      });
  const auto field = [&]<class T>(const char* name, std::atomic<T> Faults::* member) {
    faults.def_prop_rw(
        name, [=](const Shared<Faults>& self) { return ((*self.pointer).*member).load(); },
        [=](const Shared<Faults>& self, T value) { (*self.pointer).*member = value; });
  };
  field("copy_delay_us", &Faults::copy_delay_us);
  field("hold_copies", &Faults::hold_copies);
  field("hold_reads", &Faults::hold_reads);
  field("copies_until_failure", &Faults::copies_until_failure);
  field("pins_until_refusal", &Faults::pins_until_refusal);
  field("shift_addresses", &Faults::shift_addresses);
  field("watchdog", &Faults::watchdog);
  field("hold_workers", &Faults::hold_workers);
  field("workers_throw", &Faults::workers_throw);
  field("piece_delay_us", &Faults::piece_delay_us);
}

void bind_pool(nb::module_& m) {
  nb::enum_<Misses>(m, "Misses")
      .value("auto", Misses::kAuto)
      .value("cpu", Misses::kCpu)
      .value("upload", Misses::kUpload)
      .value("numpy", Misses::kCallback);
  nb::enum_<Host>(m, "Host").value("all", Host::kAll).value("offloaded", Host::kOffloaded).value("disk", Host::kDisk);
  nb::enum_<Direction>(m, "Direction")
      .value("on_device", Direction::kOnDevice)
      .value("to_device", Direction::kToDevice)
      .value("to_host", Direction::kToHost);

  nb::class_<PoolId>(m, "Pool")
      .def(
          "__init__",
          [](PoolId* self, const Shared<Backend>& backend, const Shape& shape, Misses misses, Host host, bool grouped,
             double timeout, int threads, const std::string& tier) {
            const PoolOptions options{misses, {host, grouped, Seconds(timeout)}};
            auto runtime = std::make_unique<Runtime>(backend.pointer, threads, tier, Seconds(timeout));
            new (self) PoolId{register_pool(std::make_shared<Pool>(std::move(runtime), shape, options))};
          },
          NoGil())
      .def_ro("id", &PoolId::id)
      .def("set_layers",
           [](PoolId pool, std::vector<Kind> kinds, int most_experts, const std::vector<size_t>& slot_bytes) {
             pool->set_layers(kinds, most_experts, slot_bytes);
           })
      .def(
          "add_expert", [](PoolId pool, int expert, const ExpertSource& s) { pool->add_expert(expert, s); }, NoGil())
      .def(
          "add_record",
          [](PoolId pool, int expert, const Shared<File>& file, int64_t start) {
            pool->add_expert(expert, RecordInFile{file.pointer, start});
          },
          NoGil())
      .def(
          "keep", [](PoolId pool, int expert) { pool->keep(expert); }, NoGil())
      .def(
          "admit", [](PoolId pool, int expert) { pool->admit(expert); }, NoGil())
      .def(
          "evict", [](PoolId pool, int expert) { pool->evict(expert); }, NoGil())
      .def(
          "seal",
          [](PoolId pool, const std::vector<int>& records, const std::vector<int>& kept) {
            return pool->seal(records, kept);
          },
          NoGil())
      .def(
          "start", [](PoolId pool) { pool->start(); }, NoGil())
      .def(
          "add_slots",
          [](PoolId pool, int size_class, Extent memory) { pool->add_slots(size_class, to_range(memory)); }, NoGil())
      .def(
          "add_staging", [](PoolId pool, Extent memory) { pool->add_staging(to_range(memory)); }, NoGil())
      .def(
          "reserve", [](PoolId pool, const std::vector<int>& swaps) { pool->reserve(swaps); }, NoGil())
      .def(
          "withdraw", [](PoolId pool, const std::vector<Extent>& extents) { pool->withdraw(to_ranges(extents)); },
          NoGil())
      .def(
          "begin_prompt",
          [](PoolId pool, const std::vector<uintptr_t>& addresses, const std::vector<Extent>& room) {
            std::vector<const void*> operands;
            for (const uintptr_t at : addresses) operands.push_back(reinterpret_cast<const void*>(at));
            return pool->begin_prompt(std::move(operands), to_ranges(room));
          },
          NoGil())
      .def(
          "end_prompt", [](PoolId pool, int64_t prompt) { pool->end_prompt(prompt); }, NoGil())
      .def(
          "copy",
          [](PoolId pool, const std::vector<std::pair<uintptr_t, uintptr_t>>& pairs, size_t bytes,
             Direction direction) {
            std::vector<Copy> copies;
            for (const auto& [to, from] : pairs)
              copies.push_back({reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), bytes});
            pool->copy(copies, direction);
          },
          NoGil())
      .def("add_weight",
           [](PoolId pool, uintptr_t at) { return pool->runtime().add_weight(reinterpret_cast<const void*>(at)); })
      .def(
          "add_table", [](PoolId pool, const NgramTable& table) { return pool->add_table(table); }, NoGil())
      .def(
          "forget_weights", [](PoolId pool) { pool->runtime().forget_weights(); }, NoGil())
      .def("set_handle", [](PoolId pool, uintptr_t at) { register_handle(reinterpret_cast<const void*>(at), pool.id); })
      .def("join",
           [](PoolId pool, int64_t group, int device_ordinal) { register_member(group, device_ordinal, pool.id); })
      .def("take_usage",
           [](PoolId pool) -> nb::object {
             Usage u = pool->take_usage();
             if (u.call.empty()) return nb::none();
             return nb::make_tuple(to_numpy(std::move(u.call_layer)), to_numpy(std::move(u.call_tokens)),
                                   to_numpy(std::move(u.call)), to_numpy(std::move(u.token)),
                                   to_numpy(std::move(u.expert)), to_numpy(std::move(u.weight)));
           })
      .def(
          "queue",
          [](PoolId pool, const std::vector<std::pair<int, int>>& moves) {
            for (const auto& [incoming, outgoing] : moves) pool->queue({incoming, outgoing});
          },
          NoGil())
      .def(
          "advance", [](PoolId pool) { return to_tuples(pool->advance()); }, NoGil())
      .def(
          "finish", [](PoolId pool) { return to_tuples(pool->finish()); }, NoGil())
      .def(
          "swap_seconds", [](PoolId pool) { return pool->swap_time().count(); }, NoGil())
      .def(
          "read_record",
          [](PoolId pool, int expert, uintptr_t to) { pool->read_record(expert, reinterpret_cast<char*>(to)); },
          NoGil())
      .def("file",
           [](PoolId pool) {
             const auto file = pool->file();
             return file ? std::optional(Shared<File>{file}) : std::nullopt;
           })
      .def("capturable", [](PoolId pool) { return pool->capturable(); })
      .def("places", [](PoolId pool) { return to_numpy(pool->places()); })
      .def(
          "rank",
          [](PoolId pool, nb::ndarray<const float, nb::c_contig, nb::device::cpu> scores) {
            pool->rank({scores.data(), scores.size()});
          },
          NoGil())
      .def("uploads",
           [](PoolId pool) {
             Uploads uploads = pool->uploads();
             return nb::make_tuple(uploads.count, to_numpy(std::move(uploads.on_hand)));
           })
      .def("moving", [](PoolId pool) { return to_numpy(pool->moving()); })
      .def(
          "stats", [](PoolId pool) { return pool->stats(); }, NoGil())
      .def(
          "fail", [](PoolId pool, const std::string& reason) { pool->fail(reason); }, NoGil())
      .def("check", [](PoolId pool) { pool->check(); });
  m.def("close_pool", close_pool, NoGil());
}

}  // namespace
}  // namespace jmo

NB_MODULE(_native, m) {
  using namespace jmo;
  nb::set_leak_warnings(false);  // Compiled programs keep their pools' ids until the process ends.
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetString(static_cast<PyObject*>(type), error.what());
        }
      },
      nb::object(nb::module_::import_("jax_moe_offload.errors").attr("PoolError")).release().ptr());
  m.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.attr("EXACT_TOKENS") = kExactTokens;
  m.attr("BAND_ROWS") = Bands::kRowStep;
  m.attr("MAX_CHOICES") = kMaxChoices;
  m.attr("SIZE_CLASSES") = kSizeClasses;
  m.attr("READ_ALIGNMENT") = File::kAlignment;
  m.attr("FEWEST_PASSING") = RecordCache::kFewestPassing;
  m.attr("ON_DISK") = kOnDisk;
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("ROW_MULTIPLE") = kSums;
  m.attr("ROUTE_RESIDENT") = int(Route::kResident);
  m.attr("ROUTE_CALLBACK") = int(Route::kCallback);
  m.def("cpu_handlers", [] { return to_capsules(cpu_handlers()); });
  m.def("cuda_handlers", [] { return to_capsules(cuda_handlers()); });
  bind_shapes(m);
  bind_backends(m);
  bind_device_profile(m);
  bind_pool(m);
}
