// The arithmetic of a hosted call on a GPU.
#pragma once

#include "cuda/exchange.h"

namespace jmo {

std::unique_ptr<Evaluation> make_cuda_evaluation(const View& view, const Call& call, std::unique_ptr<Stream> copies,
                                                 std::span<const uint32_t> order, std::span<const Route> routes,
                                                 Workers& workers, Exchanges& exchanges);

}  // namespace jmo
