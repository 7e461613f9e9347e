// The CPU's side of workers/dense.h and workers/attention.h.
#pragma once

#include "workers/attention.h"
#include "workers/dense.h"
#include "workers/workers.h"

namespace jmo {

void run_linear_on_cpu(const Linear& linear, Workers& workers);
// A block-diagonal dense layer. x is [tokens, groups, columns], and group g is multiplied by the g-th equal share of
// the matrix's rows. The matrix has one band.
void run_grouped_linear_on_cpu(const Linear& linear, int groups, Workers& workers);
void take_rows_on_cpu(const TakeRows& take);
void run_add_norm_on_cpu(const AddNorm& norm);
void run_attention_on_cpu(const Attention& attention, Workers& workers);
void write_rows_on_cpu(const PageRows& rows);
void read_rows_on_cpu(const PageRows& rows);

}  // namespace jmo
