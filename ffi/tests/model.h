// Random experts, random calls on them, and the answer in float64.
#pragma once

#include <string>
#include <vector>

#include "formats/packing.h"
#include "protocol/call.h"

namespace jmo::test {

constexpr int kLayers = 2, kExperts = 8, kAllExperts = kLayers * kExperts;
constexpr DType kDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// Normal values, in `dtype`.
std::vector<char> random_array(DType dtype, size_t count, float scale, unsigned seed);

// A call's operands and results.
struct Batch {
  Batch(const Shape& shape, int tokens, int top_k, unsigned seed, DType dtype = DType::kFloat32);
  // One token that chooses these experts of the first layer.
  Batch(const Shape& shape, const std::vector<int32_t>& chosen);

  Call call();
  bool is_nan() const;

  int tokens, top_k;
  DType dtype;
  int32_t layer;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  std::vector<char> x, y;
  std::vector<Route> routes;
};

class Model {
 public:
  explicit Model(const Shape& shape);
  ~Model();
  Model(const Model&) = delete;

  ExpertSource in_memory(int expert) const;
  // Experts lie in the file in order, at offsets that direct reads cannot start from.
  ExpertSource in_file(int expert);
  // Cuts the file in the middle of this expert's second matrix.
  void truncate_file_in(int expert);
  // Always with the same bytes and mtime, so it undoes a truncation.
  void write_file();
  std::vector<char> record(int expert) const;

  // Fails the test unless the batch's y is the float64 answer, within rounding.
  void check(const Batch& batch) const;

  const Shape shape;
  const Kind kind;

 private:
  struct Weights {
    int rows, columns;
    std::vector<char> matrix, bias;
    int64_t offset;
  };

  ExpertSource source(int expert, const std::shared_ptr<File>& file) const;
  std::vector<double> project(int expert, int part, const std::vector<double>& x) const;
  std::vector<double> apply(int expert, const std::vector<double>& x) const;

  const DType dtype_;
  std::vector<Weights> parts_;
  std::string path_;
  std::shared_ptr<File> file_;
};

}  // namespace jmo::test
