// Compiled once for each instruction set, with its NAME, the LANES of a vector, and whether it multiplies bf16 PAIRS.
// All else has internal linkage and no standard template is used, so the linker cannot mix up the sets' code.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "call.h"

namespace {
// Each builds on those above it.
#include "vectors.h"
#include "tasks.h"
#include "products.h"
#include "tiles.h"
#include "pairs.h"
#include "attention.h"
#include "decode_attention.h"
#include "tokenwise.h"
#include "logits.h"
#include "weights.h"
#include "dense.h"
#include "integers.h"
#if PAIRS
#include "panels.h"
#endif
#include "fused_linear.h"
#include "quantize.h"
#include "adapters.h"
#include "delta_rule.h"
#include "short_convolution.h"
}  // namespace

extern const Kernel NAME[] = {
    {"multiply", multiply},
    {"multiply_dense", multiply_dense},
    {"fused_linear", fused_linear},
    {"fused_linear_backward", fused_linear_backward},
#if PAIRS
    {"weight_gradient", weight_gradient},
#endif
    {"norm", norm},
    {"rotary", rotary},
    {"gate", gate},
    {"decode_attention_with_sinks", decode_attention},  // An older build would take the sinks for the output.
    {"attention", attention},
    {"attention_with_branches", attention},  // A build that would not read the branches lacks this name, and so fails.
    {"attention_backward", attention_backward},
    {"norm_backward", norm_backward},
    {"logits", logits},
    {"dequantize", dequantize},
    {"quantize", quantize},
    {"adapter_gradients", adapter_gradients},
    {"gated_delta_rule", gated_delta_rule},
    {"gated_delta_rule_backward", gated_delta_rule_backward},
    {"short_convolution", short_convolution},
    {"short_convolution_backward", short_convolution_backward},
    {},
};
