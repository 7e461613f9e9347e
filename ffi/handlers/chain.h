// The other side of native/chain.py: one custom call that runs several operations, each on views of its buffers.
#pragma once

#include <algorithm>

#include "handlers/decode.h"

namespace jmo {

// The first argument is the pool's handle. It is looked up only if an operation needs the pool or its runtime.
struct Chain {
  ffi::Dictionary attributes;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  mutable std::shared_ptr<Pool> found = nullptr;

  Pool& pool() const {
    if (!found) found = find_pool(id_of(*arguments.get<ffi::AnyBuffer>(0)));
    return *found;
  }

  int links() const { return *attributes.get<int32_t>("links"); }

  // The results are numbered on from the arguments.
  ffi::AnyBuffer buffer(size_t index) const {
    if (index < arguments.size()) return *arguments.get<ffi::AnyBuffer>(index);
    if (index - arguments.size() >= results.size()) throw Error("a chain has no buffer ", index);
    return **results.get<ffi::AnyBuffer>(index - arguments.size());
  }
};

// One operation. Its views are its results, its operands, and those weights that the runtime does not list.
class Link {
 public:
  Link(const Chain& chain, int index) : chain_(chain), prefix_(std::to_string(index) + ".") {
    // For each view: its buffer, its offset there, its dtype, its rank and its dimensions.
    const auto words = attribute<ffi::Span<const int64_t>>("views");
    for (const int64_t* at = words.begin(); at < words.end(); at += 4 + at[3]) {
      char* start = static_cast<char*>(chain.buffer(at[0]).untyped_data()) + at[1];
      views_.push_back(
          {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(at[2]), start, at[3], const_cast<int64_t*>(at + 4)});
    }
  }

  Pool& pool() const { return chain_.pool(); }
  Workers& workers() const { return pool().runtime().workers(); }

  template <class T>
  T attribute(const char* name) const {
    const auto value = chain_.attributes.get<T>(prefix_ + name);
    if (!value.has_value()) throw Error("a kernel's attribute ", name, " is missing or of the wrong type");
    return *value;
  }
  float number(const char* name) const { return attribute<float>(name); }
  int integer(const char* name) const { return attribute<int32_t>(name); }

  std::string_view operation() const { return attribute<std::string_view>("operation"); }

  // This operation's entry in a platform's table.
  template <class Table>
  auto find_in(const Table& table) const {
    const auto found = table.find(operation());
    if (found == table.end()) throw Error("this platform has no kernel for ", operation());
    return found->second;
  }

  ffi::AnyBuffer operand(size_t index) const { return view(results_ + index); }
  ffi::AnyBuffer result(size_t index) const { return view(index); }

  // An empty array stands for one that is absent, and gives null.
  template <class T = void>
  static T* data(const ffi::AnyBuffer& buffer) {
    return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
  }
  template <class T = void>
  const T* in(size_t index) const {
    return data<T>(operand(index));
  }
  template <class T = void>
  T* out(size_t index) const {
    return data<T>(result(index));
  }

  template <class T = void>
  const T* weight(size_t index) const {
    const auto indices = attribute<ffi::Span<const int32_t>>("weights");
    if (index >= indices.size()) throw Error("a kernel was called with too few weights");
    if (indices[index] == kAbsent) return nullptr;
    if (indices[index] != kArgument) return static_cast<const T*>(pool().runtime().weight(indices[index]));
    return data<T>(view(views_.size() - std::count(indices.begin() + index, indices.end(), kArgument)));
  }

 private:
  static constexpr int32_t kArgument = -1, kAbsent = -2;

  ffi::AnyBuffer view(size_t index) const {
    if (index >= views_.size()) throw Error("a kernel was called with too few arrays");
    return ffi::AnyBuffer(&views_[index]);
  }

  const Chain& chain_;
  const std::string prefix_;
  const int results_ = integer("results");
  std::vector<XLA_FFI_Buffer> views_;
};

}  // namespace jmo
