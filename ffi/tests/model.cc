#include "tests/model.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>

#include "tests/harness.h"

namespace jmo::test {

std::vector<char> random_array(DType dtype, size_t count, float scale, unsigned seed) {
  std::vector<char> array(count * size_of(dtype));
  std::minstd_rand random(seed + 1);
  std::normal_distribution<float> normal(0, scale);
  for (size_t i = 0; i < count; ++i) write_rounded(dtype, array.data(), i, normal(random));
  return array;
}

Batch::Batch(const Shape& shape, int tokens, int top_k, unsigned seed, DType dtype)
    : tokens(tokens),
      top_k(top_k),
      dtype(dtype),
      layer(seed % kLayers),
      x(random_array(dtype, tokens * shape.hidden, 1, seed + 1000)),
      y(x.size(), 0x55),
      routes(tokens * top_k, Route::kNone) {
  std::mt19937 random(seed);
  for (int c = 0; c < tokens * top_k; ++c) {
    ids.push_back(random() % shape.experts);
    weights.push_back((1 + random() % 100) / 100.f);
  }
}

Batch::Batch(const Shape& shape, const std::vector<int32_t>& chosen) : Batch(shape, 1, chosen.size(), 0) {
  ids = chosen;
}

Call Batch::call() {
  Call call{};
  call.tokens = tokens, call.top_k = top_k, call.x_dtype = call.y_dtype = dtype;
  call.x = x.data(), call.ids = ids.data(), call.weights = weights.data(), call.layer = &layer;
  call.y = y.data(), call.routes = routes.data();
  return call;
}

bool Batch::is_nan() const {
  for (size_t i = 0; i < y.size() / size_of(dtype); ++i) {
    if (!std::isnan(read_as_float(dtype, y.data(), i))) return false;
  }
  return true;
}

Model::Model(const Shape& shape)
    : shape(shape),
      kind(shape.kind(shape.experts, shape.width, Format::plain(shape.dtype), Format::plain(shape.dtype),
                      Format::plain(shape.dtype))),
      dtype_(shape.dtype) {
  int64_t offset = 8;
  for (int i = 0; i < kAllExperts * kParts; ++i) {
    const bool down = i % kParts == kDown;
    const int rows = down ? shape.hidden : shape.width, columns = down ? shape.width : shape.hidden;
    parts_.push_back({rows, columns, random_array(dtype_, rows * columns, 1 / std::sqrt(columns), 7919 * i),
                      random_array(DType::kFloat32, shape.biases ? rows : 0, 0.5f, 104729 * i + 1), offset});
    offset += parts_.back().matrix.size() + parts_.back().bias.size();
  }
}

Model::~Model() {
  if (!path_.empty()) unlink(path_.c_str());
}

ExpertSource Model::source(int expert, const std::shared_ptr<File>& file) const {
  const auto tensor = [&](DType dtype, int rows, int columns, const std::vector<char>& data, int64_t offset) {
    Tensor tensor{};
    tensor.dtype = dtype, tensor.rows = rows, tensor.columns = columns;
    tensor.row_stride = columns, tensor.column_stride = 1;
    tensor.file = file, tensor.start = file ? offset : reinterpret_cast<int64_t>(data.data());
    return tensor;
  };
  ExpertSource source{};
  for (int part = 0; part < kParts; ++part) {
    const Weights& w = parts_[expert * kParts + part];
    source[part].packing = Packing::plain(dtype_);
    source[part].weights = tensor(dtype_, w.rows, w.columns, w.matrix, w.offset);
    if (shape.biases) source[part].bias = tensor(DType::kFloat32, 1, w.rows, w.bias, w.offset + w.matrix.size());
  }
  return source;
}

ExpertSource Model::in_memory(int expert) const { return source(expert, nullptr); }

ExpertSource Model::in_file(int expert) {
  if (!file_) {
    const char* folder = getenv("TMPDIR");
    path_ = std::string(folder ? folder : "/tmp") + "/experts-XXXXXX";
    const int descriptor = mkstemp(path_.data());
    CHECK(descriptor >= 0, path_);
    close(descriptor);
    write_file();
    file_ = std::make_shared<File>(path_);
  }
  return source(expert, file_);
}

void Model::write_file() {
  const int descriptor = open(path_.c_str(), O_WRONLY);
  CHECK(descriptor >= 0, path_);
  for (const Weights& w : parts_) {
    std::vector<char> bytes = w.matrix;
    bytes.insert(bytes.end(), w.bias.begin(), w.bias.end());
    CHECK(pwrite(descriptor, bytes.data(), bytes.size(), w.offset) == ssize_t(bytes.size()));
  }
  const timespec times[2] = {};
  CHECK(futimens(descriptor, times) == 0);
  close(descriptor);
}

void Model::truncate_file_in(int expert) {
  const Weights& up = parts_[expert * kParts + kUp];
  CHECK(truncate(path_.c_str(), up.offset + up.matrix.size() / 2) == 0);
}

std::vector<char> Model::record(int expert) const {
  std::vector<char> record(kind.record_bytes());
  pack_record(shape, kind, in_memory(expert), record.data());
  return record;
}

std::vector<double> Model::project(int expert, int part, const std::vector<double>& x) const {
  const Weights& w = parts_[expert * kParts + part];
  const char* matrix = w.matrix.data();
  const double* in = x.data();
  std::vector<double> out(w.rows);
  for (int r = 0; r < w.rows; ++r) {
    double sum = shape.biases ? read_as_float(DType::kFloat32, w.bias.data(), r) : 0;
    for (int c = 0; c < w.columns; ++c) sum += in[c] * read_as_float(dtype_, matrix, r * w.columns + c);
    out[r] = sum;
  }
  return out;
}

std::vector<double> Model::apply(int expert, const std::vector<double>& x) const {
  const Activation& a = shape.activation;
  std::vector<double> hidden = project(expert, kGate, x);
  const std::vector<double> up = project(expert, kUp, x);
  for (int i = 0; i < shape.width; ++i) {
    const double z = std::min<double>(a.gated ? hidden[i] : up[i], a.limit), positive = std::max(z, 0.0);
    const double by_function[] = {z / (1 + std::exp(-a.slope * (z + a.cubic * z * z * z))), positive,
                                  positive * positive, z * std::erfc(-z / std::sqrt(2)) / 2};
    hidden[i] = by_function[int(a.function)] * (a.gated ? std::clamp<double>(up[i], -a.limit, a.limit) + a.offset : 1);
  }
  return project(expert, kDown, hidden);
}

void Model::check(const Batch& batch) const {
  const double rounding = batch.dtype == DType::kBFloat16 ? 0x1p-8 : batch.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-24;
  for (int token = 0; token < batch.tokens; ++token) {
    std::vector<double> x(shape.hidden), y(shape.hidden);
    for (int i = 0; i < shape.hidden; ++i) x[i] = read_as_float(batch.dtype, batch.x.data(), token * shape.hidden + i);
    for (int c = token * batch.top_k; c < (token + 1) * batch.top_k; ++c) {
      if (batch.ids[c] < 0 || batch.ids[c] >= shape.experts || batch.routes[c] == Route::kCallback) continue;
      const std::vector<double> out = apply(batch.layer * shape.experts + batch.ids[c], x);
      for (int i = 0; i < shape.hidden; ++i) y[i] += batch.weights[c] * out[i];
    }
    for (int i = 0; i < shape.hidden; ++i) {
      const double got = read_as_float(batch.dtype, batch.y.data(), token * shape.hidden + i);
      CHECK(std::abs(got - y[i]) <= 1e-5 + rounding * std::abs(y[i]), "token ", token, ": ", got, " for ", y[i]);
    }
  }
}

}  // namespace jmo::test
