// The launchers of the kernels that work on several residual streams: hyper-connections and n-grams.
#pragma once

#include "cuda/device.h"
#include "cuda/drafts.h"
#include "workers/dense.h"

namespace jmo {

struct NgramRows;
struct View;

// The residual streams of some tokens, with the previous layer's output not yet added. Their value is x + gates * (wide
// + narrow), where `wide` is a term in float32 and `narrow` one in the model's dtype.
struct Streams {
  int tokens, count, hidden;
  DType dtype;         // the model's, of narrow and of every weight that is not packed
  const float* x;      // [tokens, count, hidden]
  const float* wide;   // [tokens, hidden]. Either term may be null.
  const void* narrow;  // like wide
  const float* gates;  // [tokens, count], or null if there is no term
};

// Makes a layer's input, which is a gated mean of the normed streams, and the gates with which that layer's output is
// added to each stream. See ops/hyper_connection.py.
struct HyperConnection {
  Streams streams;
  Norm norm;       // of each stream apart
  Bands down, up;  // Down's first rows make up's input, and the next ones the gates.
  float* total;    // like x
  float* gates;    // [tokens, count], or null
  void* mixed;     // [tokens, hidden]
  float* normed;   // scratch, like x
  float* partial;  // scratch, [tokens, count, down's rows]: each stream's share of down's product

  JMO_SHARED int rank() const { return up.columns(); }
  JMO_SHARED int down_rows() const { return rank() + (gates ? streams.count : 0); }
};
void launch_hyper_connection(const HyperConnection& connection, Queue queue);

// Has a CPU worker look the n-grams up in their table, and waits for the rows.
void launch_ngram_rows(const NgramRows& rows, const View& view, Queue queue);

// Gates an n-gram embedding into the streams, for a decode step. See ops/ngrams.py.
struct NgramStep {
  Streams streams;
  int taps, dilation;
  int stride;  // of projected
  float epsilon;
  const float* projected;  // each stream's key, and then the one value
  const int32_t* rows;     // each sequence's row of the state; negative for padding
  const void *key_norm, *query_norm, *convolution_norm, *convolution;
  float* window;  // [rows, (taps - 1) * dilation, count, hidden], updated in place
  float* total;
  Drafts drafts;  // It keeps what each would add to the window.
};
void launch_ngram_step(const NgramStep& step, Queue queue);

}  // namespace jmo
