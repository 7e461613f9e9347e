// Loads a file from model_file.py into llama.cpp, and times the requests that driver.py sends.
//
// Usage: driver LIBRARIES FILE PLACEMENT
// PLACEMENT is "gpu", "offloaded" (the experts stay in host memory) or "cpu". Each line of input gets one of output:
//   context CACHE_BYTES CPU_SHARE POSITIONS BATCH THREADS  ->  the GPU memory that the model and the context take
//   request PROMPT_LENGTH TOKEN...                         ->  the milliseconds of the prompt, and of all decode steps
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "gguf.h"
#include "llama.h"

namespace {

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << message << std::endl;
  std::_Exit(1);
}

// The whole GGUF as a stream: the file's bytes, and then random weights of each tensor's type. llama.cpp loads it as it
// does any model, but no disk has to hold it. llama_model_init_from_user would not do: it creates every optional
// tensor, and their scales add operations to the graph.
class PaddedFile {
 public:
  explicit PaddedFile(const char* path) : start_(std::filesystem::file_size(path)) {
    std::ifstream(path, std::ios::binary).read(start_.data(), start_.size());
    gguf_context* header = gguf_init_from_file(path, {/*no_alloc=*/true, /*ctx=*/nullptr});
    if (!header) Fail("llama.cpp cannot read the model's header");
    for (int64_t tensor = 0; tensor < gguf_get_n_tensors(header); ++tensor) {
      const size_t begin = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, tensor);
      types_[begin] = gguf_get_tensor_type(header, tensor);
      size_ = begin + GGML_PAD(gguf_get_tensor_size(header, tensor), gguf_get_alignment(header));
    }
    gguf_free(header);
  }

  FILE* Open() {
    cookie_io_functions_t functions = {};
    functions.read = [](void* self, char* out, size_t size) { return static_cast<PaddedFile*>(self)->Read(out, size); };
    functions.seek = [](void* self, off64_t* to, int from) { return static_cast<PaddedFile*>(self)->Seek(to, from); };
    FILE* stream = fopencookie(this, "rb", functions);
    setvbuf(stream, buffer_.data(), _IOFBF, buffer_.size());
    return stream;
  }

 private:
  static constexpr int kNoiseWeights = 1 << 18;
  static constexpr float kNoiseDeviation = 0.02f;

  // Stops at the end of the file, of a tensor or of the noise. stdio asks again for the rest.
  ssize_t Read(char* out, size_t size) {
    if (position_ >= size_) return 0;
    if (position_ < start_.size()) return Copy(out, &start_[position_], std::min(size, start_.size() - position_));
    const auto next = types_.upper_bound(position_);
    const auto [begin, type] = *std::prev(next);
    const size_t end = next == types_.end() ? size_ : next->first;
    const std::vector<char>& noise = Noise(type);
    const size_t offset = (position_ - begin) % noise.size();
    return Copy(out, &noise[offset], std::min({size, end - position_, noise.size() - offset}));
  }

  ssize_t Copy(char* out, const char* source, size_t size) {
    std::memcpy(out, source, size);
    position_ += size;
    return size;
  }

  int Seek(off64_t* to, int from) {
    *to += from == SEEK_SET ? 0 : from == SEEK_CUR ? position_ : size_;
    position_ = *to;
    return 0;
  }

  const std::vector<char>& Noise(ggml_type type) {
    std::vector<char>& bytes = noise_[type];
    if (bytes.empty()) {
      std::mt19937 generator;
      std::normal_distribution<float> normal(0, kNoiseDeviation);
      std::vector<float> weights(kNoiseWeights);
      std::generate(weights.begin(), weights.end(), [&] { return normal(generator); });
      const std::vector<float> importance(kNoiseWeights, 1);  // The smallest types cannot be made without one.
      bytes.resize(ggml_row_size(type, kNoiseWeights));
      ggml_quantize_chunk(type, weights.data(), bytes.data(), 0, 1, kNoiseWeights, importance.data());
    }
    return bytes;
  }

  std::vector<char> start_;
  std::vector<char> buffer_ = std::vector<char>(128 << 10);  // Small enough to stay in the processor's cache.
  std::map<size_t, ggml_type> types_;                        // by where each tensor begins
  std::map<ggml_type, std::vector<char>> noise_;
  size_t size_ = 0;
  size_t position_ = 0;
};

void LogErrors(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

ggml_backend_dev_t FindGpu(const std::string& libraries) {
  if (ggml_backend_dev_t gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU)) return gpu;
  ggml_backend_load((libraries + "/libggml-cuda.so").c_str());  // Unlike loading them all, this logs why it fails.
  Fail("JAX has a GPU, but this llama.cpp has none; build it with -DGGML_CUDA=ON");
}

int64_t FreeBytes(ggml_backend_dev_t gpu) {
  size_t free = 0, total = 0;
  if (gpu) ggml_backend_dev_memory(gpu, &free, &total);
  return free;
}

template <typename Function>
Function* CpuFunction(const char* name) {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (!cpu) Fail("llama.cpp's CPU backend did not load");
  return reinterpret_cast<Function*>(ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), name));
}

ggml_threadpool_t ReplaceThreadpool(ggml_threadpool_t old, int threads) {
  if (old) CpuFunction<decltype(ggml_threadpool_free)>("ggml_threadpool_free")(old);
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  return CpuFunction<decltype(ggml_threadpool_new)>("ggml_threadpool_new")(&params);
}

llama_model* Load(const char* path, ggml_backend_dev_t gpu, bool offloaded) {
  // Static, since the model keeps these pointers.
  static ggml_backend_dev_t devices[] = {gpu, nullptr};
  static const llama_model_tensor_buft_override host_experts[] = {{"_exps\\.", ggml_backend_cpu_buffer_type()}, {}};
  llama_model_params params = llama_model_default_params();
  params.devices = devices;
  params.n_gpu_layers = gpu ? -1 : 0;
  params.tensor_buft_overrides = offloaded ? host_experts : nullptr;
  params.load_mode = LLAMA_LOAD_MODE_NONE;  // Without mmap, host experts go into pinned memory.
  PaddedFile file(path);
  FILE* stream = file.Open();
  llama_model* model = llama_model_load_from_file_ptr(stream, params);
  std::fclose(stream);
  if (!model) Fail("llama.cpp did not load the model");
  return model;
}

llama_context* NewContext(llama_model* model, std::istream& words) {
  llama_context_params params = llama_context_default_params();
  words >> params.moe_cache_size >> params.moe_cache_cpu_share >> params.n_ctx >> params.n_batch >> params.n_threads;
  params.n_ubatch = params.n_batch;
  params.n_outputs_max = 1;
  params.n_threads_batch = params.n_threads;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  llama_context* context = llama_init_from_model(model, params);
  if (!context) Fail("llama.cpp did not create a context");
  return context;
}

// Returns the milliseconds until the last token's logits are on the host.
double Process(llama_context* context, llama_token* tokens, size_t count) {
  const auto start = std::chrono::steady_clock::now();
  const size_t batch = llama_n_batch(context);
  for (size_t done = 0; done < count; done += batch) {
    const int status = llama_decode(context, llama_batch_get_one(tokens + done, std::min(batch, count - done)));
    if (status) Fail("llama_decode returned " + std::to_string(status));
  }
  if (!std::isfinite(*llama_get_logits_ith(context, -1))) Fail("llama.cpp's logits are not finite");
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

void TimeRequest(llama_context* context, std::istream& words) {
  size_t prompt;
  words >> prompt;
  std::vector<llama_token> tokens(std::istream_iterator<llama_token>(words), {});
  llama_memory_clear(llama_get_memory(context), /*data=*/true);
  const double prompt_ms = Process(context, tokens.data(), prompt);
  double decode_ms = 0;
  for (size_t step = prompt; step < tokens.size(); ++step) decode_ms += Process(context, &tokens[step], 1);
  std::cout << prompt_ms << " " << decode_ms << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) Fail("usage: driver LIBRARIES FILE gpu|offloaded|cpu");
  const std::string libraries = argv[1], placement = argv[3];
  llama_log_set(LogErrors, nullptr);
  ggml_backend_load_all_from_path(libraries.c_str());
  llama_backend_init();
  ggml_backend_dev_t gpu = placement == "cpu" ? nullptr : FindGpu(libraries);
  const int64_t free_at_start = FreeBytes(gpu);  // CUDA's own context is in neither engine's budget.
  llama_model* model = Load(argv[2], gpu, placement == "offloaded");
  ggml_threadpool_t threadpool = nullptr;
  llama_context* context = nullptr;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "context") {
      llama_free(context);
      context = NewContext(model, words);
      threadpool = ReplaceThreadpool(threadpool, llama_n_threads(context));
      llama_attach_threadpool(context, threadpool, nullptr);
      std::cout << free_at_start - FreeBytes(gpu) << std::endl;
    } else {
      TimeRequest(context, words);
    }
  }
  std::_Exit(0);  // The kernel frees the model sooner than llama.cpp would.
}
