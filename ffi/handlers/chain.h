// The other side of native/chain.py: one custom call that runs several operations, each on views of its buffers.
#pragma once

#include <algorithm>
#include <span>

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

  // The memory of all the links' blank arrays (see cuda/blank.h). It is the end of the workspace, which is the call's
  // last result.
  std::span<char> blanks() const {
    const ffi::AnyBuffer workspace = buffer(arguments.size() + results.size() - 1);
    const std::span whole(static_cast<char*>(workspace.untyped_data()), workspace.size_bytes());
    return whole.last(*attributes.get<int32_t>("blank_bytes"));
  }

  // Buffers are numbered with the arguments first, and then the results.
  ffi::AnyBuffer buffer(size_t index) const {
    if (index < arguments.size()) return *arguments.get<ffi::AnyBuffer>(index);
    if (index - arguments.size() >= results.size()) throw Error("a chain has no buffer ", index);
    return **results.get<ffi::AnyBuffer>(index - arguments.size());
  }
};

// One of an operation's arrays. It converts to a pointer, which is null if the array is absent or empty.
class Array {
 public:
  explicit Array(const XLA_FFI_Buffer* view) : view_(view) {}

  bool given() const { return view_->dtype != XLA_FFI_DataType_INVALID; }
  ffi::AnyBuffer buffer() const { return ffi::AnyBuffer(view_); }
  DType dtype() const { return dtype_of(buffer()); }
  // A negative axis counts from the last.
  int extent(int axis) const {
    if (axis < -view_->rank || axis >= view_->rank) throw Error("a kernel's array has no axis ", axis);
    return view_->dims[axis < 0 ? view_->rank + axis : axis];
  }
  // The product of all extents but the last.
  int rows() const { return buffer().element_count() / extent(-1); }

  template <class T>
  operator T*() const {
    if (!given() || !buffer().element_count()) return nullptr;
    using Element = std::remove_const_t<T>;
    if ((std::is_same_v<Element, float> && view_->dtype != XLA_FFI_DataType_F32) ||
        (std::is_same_v<Element, int32_t> && view_->dtype != XLA_FFI_DataType_S32)) {
      throw Error("a kernel's array has the wrong dtype");
    }
    return static_cast<T*>(view_->data);
  }

 private:
  const XLA_FFI_Buffer* view_;
};

// One operation. A kernel asks for each array by the role and the name that `Runtime.call` declared for it, so the two
// sides cannot disagree unnoticed. `Role` in native/chain.py says what each role allows.
class Link {
 public:
  Link(const Chain& chain, int index) : chain_(chain), prefix_(std::to_string(index) + ".") {
    // For each array: its buffer, its offset there, its dtype, its rank and its dimensions.
    const auto words = attribute<ffi::Span<const int64_t>>("views");
    std::string_view names = attribute<std::string_view>("names");
    for (const int64_t* at = words.begin(); at < words.end(); at += 4 + at[3]) {
      const size_t length = names.find(' ');
      arrays_.push_back({names.substr(0, length),
                         {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(at[2]), address(at[0], at[1]), at[3],
                          const_cast<int64_t*>(at + 4)}});
      names.remove_prefix(length + 1);
    }
  }

  Pool& pool() const { return chain_.pool(); }
  Workers& workers() const { return pool().runtime().workers(); }

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = chain_.attributes.get<T>(std::string(prefix_).append(name));
    if (!value.has_value()) throw Error("a kernel's attribute ", name, " is missing or of the wrong type");
    return *value;
  }
  float number(std::string_view name) const { return attribute<float>(name); }
  int integer(std::string_view name) const { return attribute<int32_t>(name); }
  bool flag(std::string_view name) const { return integer(name); }

  std::string_view operation() const { return attribute<std::string_view>("operation"); }

  // This operation's entry in a platform's table.
  template <class Table>
  auto find_in(const Table& table) const {
    const auto found = table.find(operation());
    if (found == table.end()) throw Error("this platform has no kernel for ", operation());
    return found->second;
  }

  Array input(std::string_view name) const { return find("input:", name); }
  Array early(std::string_view name) const { return find("early:", name); }
  Array state(std::string_view name) const { return find("state:", name); }
  Array weight(std::string_view name) const { return find("weight:", name); }
  Array result(std::string_view name) const { return find("result:", name); }
  Array blank(std::string_view name) const { return find("blank:", name); }

 private:
  static constexpr int64_t kListed = -1, kAbsent = -2;  // in the place of a buffer

  void* address(int64_t buffer, int64_t offset) const {
    if (buffer == kAbsent) return nullptr;
    if (buffer == kListed) return const_cast<void*>(pool().runtime().weight(offset));
    return static_cast<char*>(chain_.buffer(buffer).untyped_data()) + offset;
  }

  Array find(std::string_view role, std::string_view name) const {
    for (const auto& [declared, view] : arrays_) {
      if (declared.starts_with(role) && declared.substr(role.size()) == name) return Array(&view);
    }
    throw Error("the kernel of ", operation(), " takes ", role, name, ", which its call does not declare");
  }

  const Chain& chain_;
  const std::string prefix_;
  std::vector<std::pair<std::string_view, XLA_FFI_Buffer>> arrays_;
};

}  // namespace jmo
