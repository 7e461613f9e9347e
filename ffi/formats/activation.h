// The function between an expert's up and down. It has the same bits everywhere; see base/arithmetic.h.
#pragma once

#include "base/arithmetic.h"

namespace jmo {

// f(gate) * (up + offset), after clamping both to `limit`. An expert without a gate has f(up) alone.
struct Activation {
  // kSigmoid is x * sigmoid(slope * (x + cubic * x^3)), which covers SiLU, GELU's tanh form and gpt-oss's.
  // In kSoftCapped, a tanh bends that first x towards `gate_cap`, and up towards `up_cap`.
  enum class Function : uint8_t { kSigmoid, kRelu, kSquaredRelu, kGelu, kSoftCapped };

  float slope = 1, cubic = 0, offset = 0, limit = INFINITY;
  Function function = Function::kSigmoid;
  bool gated = true;
  float gate_cap = 0, up_cap = 0;

  JMO_SHARED float of(float x) const {
    x = capped(x);
    if (function == Function::kSigmoid) return x / inverse_sigmoid(x);
    if (function == Function::kGelu) return x * normal_below(x);
    if (function == Function::kSoftCapped) return gate_cap * tanh_of(x / gate_cap) / inverse_sigmoid(x);
    const float positive = x < 0 ? 0.f : x;
    return function == Function::kRelu ? positive : positive * positive;
  }

  JMO_SHARED float operator()(float gate, float up) const { return of(gate) * multiplier(up); }

  // Calls `write(column, value)` for what row `r` of both sides gives; see Shape::side.
  template <class Write>
  JMO_SHARED void of_sides(int r, int rows, float left, float right, Write write) const {
    const float first = of(left);
    write(r, gated ? first * multiplier(right) : first);
    if (!gated) write(rows + r, of(right));
  }

  // Replaces gate and up by their gradients, given that of the result. Returns the result times that gradient.
  JMO_SHARED float backward(float& gate, float& up, float gradient) const {
    if (!gated) {
      const float value = of(up);
      up = gradient * derivative(up);
      return value * gradient;
    }
    const float value = of(gate), factor = multiplier(up);
    gate = gradient * derivative(gate) * factor;
    const float bent = function == Function::kSoftCapped ? tanh_of(up / up_cap) : 0.f;
    up = fabsf(up) > limit ? 0.f : gradient * value * (1.f - bent * bent);
    return value * factor * gradient;
  }

  JMO_SHARED float derivative(float x) const {
    if (x > limit) return 0;
    if (function == Function::kGelu) return normal_below(x) + x * 0.398942280f * exponential(-0.5f * x * x);
    if (function == Function::kSoftCapped) {
      const float bent = tanh_of(x / gate_cap), sigmoid = 1.f / inverse_sigmoid(x);
      return sigmoid * (1.f - bent * bent + gate_cap * bent * (1.f - sigmoid));
    }
    if (function != Function::kSigmoid) return x <= 0 ? 0.f : function == Function::kRelu ? 1.f : 2 * x;
    const float sigmoid = 1.f / inverse_sigmoid(x);
    return sigmoid * (1.f + x * (1.f - sigmoid) * slope * (1.f + 3.f * cubic * x * x));
  }

  // Not fminf, which would swallow a NaN.
  JMO_SHARED float capped(float value) const { return value > limit ? limit : value; }
  JMO_SHARED float multiplier(float up) const {
    up = -capped(-capped(up));
    return (function == Function::kSoftCapped ? up_cap * tanh_of(up / up_cap) : up) + offset;
  }
  JMO_SHARED float inverse_sigmoid(float x) const { return 1.f + exponential(-slope * fmaf(cubic * x * x, x, x)); }

  // The last term passes on a NaN, which exponential() swallows.
  JMO_SHARED static float tanh_of(float x) { return 1.f - 2.f / (1.f + exponential(2.f * x)) + 0.f * x; }

  // The normal distribution's share below x, to 2e-7: formula 26.2.17 of Abramowitz and Stegun.
  JMO_SHARED static float normal_below(float x) {
    const float t = 1.f / fmaf(0.2316419f, fabsf(x), 1.f);
    float series = fmaf(t, 1.330274429f, -1.821255978f);
    series = fmaf(series, t, 1.781477937f);
    series = fmaf(series, t, -0.356563782f);
    series = fmaf(series, t, 0.319381530f);
    const float tail = series * t * 0.398942280f * exponential(-0.5f * x * x);
    return x < 0 ? tail : 1.f - tail;
  }
};

}  // namespace jmo
