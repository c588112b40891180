// Calls every operator of the C API with shapes, strides, attributes and index values that
// libFuzzer chooses. A call must be refused with a status and a message, or run without a
// sanitizer's finding.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "acl/acl.h"
#include "aclnnop/aclnn_cast.h"
#include "aclnnop/aclnn_moe_compute_expert_tokens.h"
#include "aclnnop/aclnn_moe_finalize_routing.h"
#include "aclnnop/aclnn_moe_finalize_routing_v2.h"
#include "aclnnop/aclnn_moe_finalize_routing_v2_grad.h"
#include "aclnnop/aclnn_moe_gating_top_k.h"
#include "aclnnop/aclnn_moe_gating_top_k_softmax.h"
#include "aclnnop/aclnn_moe_gating_top_k_softmax_v2.h"
#include "aclnnop/aclnn_moe_init_routing.h"
#include "aclnnop/aclnn_moe_init_routing_v2.h"
#include "aclnnop/aclnn_moe_init_routing_v2_grad.h"
#include "aclnnop/aclnn_moe_init_routing_v3.h"
#include "aclnnop/aclnn_moe_re_routing.h"
#include "aclnnop/aclnn_moe_token_permute.h"
#include "aclnnop/aclnn_moe_token_permute_grad.h"
#include "aclnnop/aclnn_moe_token_permute_with_ep.h"
#include "aclnnop/aclnn_moe_token_permute_with_ep_grad.h"
#include "aclnnop/aclnn_moe_token_permute_with_routing_map.h"
#include "aclnnop/aclnn_moe_token_permute_with_routing_map_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute.h"
#include "aclnnop/aclnn_moe_token_unpermute_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_ep.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_ep_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_routing_map.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_routing_map_grad.h"
#include "arguments.h"

#define CALL(Name, ...) call(aclnn##Name##GetWorkspaceSize, aclnn##Name, __VA_ARGS__)

namespace anynpu::fuzz {
namespace {

constexpr uint64_t kMaxWorkspace = 16 << 20;

struct Tally {
  uint64_t calls = 0;
  uint64_t launched = 0;
  ~Tally() { std::fprintf(stderr, "%lu of %lu calls reached the kernels\n", launched, calls); }
} g_tally;

void require(bool holds) {
  if (holds) return;
  std::fprintf(stderr, "unexpected result: %s\n", aclGetRecentErrMsg());
  std::abort();
}

// T tokens of width H, E experts, K experts per token, N slots, a capacity C and M permuted rows.
class Case : Arguments {
 public:
  using Arguments::Arguments;

  void run() {
    (this->*pick({&Case::cast, &Case::permute, &Case::permute_with_ep, &Case::routing_map,
                  &Case::gating, &Case::init_routing, &Case::init_routing_v3,
                  &Case::finalize_routing, &Case::regroup}))();
  }

 private:
  const int64_t T = size(24);
  const int64_t H = size(80);
  const int64_t E = size(20);
  const int64_t K = std::min(size(8), flip() ? 1 << 20 : E);
  const int64_t N = T * K;
  const int64_t C = between(1, T);
  const int64_t M = flip() ? between(1, N) : N;
  const aclDataType F = any_float();

  aclDataType any_float() { return pick({ACL_FLOAT, ACL_FLOAT16, ACL_BF16}); }
  aclDataType any_int() { return pick({ACL_INT32, ACL_INT64}); }
  int64_t mode(int64_t last) { return attribute(between(0, last)); }
  aclTensor* in(Dims shape) { return input(F, std::move(shape)); }
  aclTensor* out(Dims shape) { return output(F, std::move(shape)); }
  aclTensor* ints_out(Dims shape) { return output(ACL_INT32, std::move(shape)); }
  aclTensor* experts(aclDataType type = ACL_INT32) { return indices({T, K}, E, type); }
  aclTensor* rows() { return indices({N}, N); }

  void call(auto first_phase, auto second_phase, auto... arguments) {
    ++g_tally.calls;
    uint64_t bytes = 0;
    aclOpExecutor* executor = nullptr;
    const aclnnStatus status = first_phase(arguments..., &bytes, &executor);
    if (status != ACLNN_SUCCESS) {
      require(executor == nullptr && *aclGetRecentErrMsg() != '\0');
      require(status == ACLNN_ERR_PARAM_NULLPTR || status == ACLNN_ERR_PARAM_INVALID ||
              status == ACLNN_ERR_INNER_TILING_ERROR);
    } else if (!complete() || bytes > kMaxWorkspace) {
      require(aclDestroyAclOpExecutor(executor) == ACLNN_SUCCESS);
    } else {
      // An idle default stream runs its work at once, on this thread.
      require(second_phase(exact_block(bytes).get(), bytes, executor, nullptr) == ACLNN_SUCCESS);
      ++g_tally.launched;
    }
  }

  void cast() {
    Dims shape(between(0, 9));
    for (int64_t& extent : shape) extent = size(shape.size() < 3 ? 300 : 4);
    const auto any_type = [&] {
      return pick({ACL_BOOL, ACL_INT8, ACL_UINT8, ACL_INT16, ACL_UINT16, ACL_INT32, ACL_UINT32,
                   ACL_INT64, ACL_UINT64, ACL_FLOAT16, ACL_BF16, ACL_FLOAT, ACL_DOUBLE,
                   ACL_COMPLEX32, ACL_COMPLEX64, ACL_COMPLEX128});
    };
    const aclDataType to = any_type();
    CALL(Cast, input(any_type(), shape), to, output(to, shape));
  }

  void permute() {
    const aclDataType P = any_float();
    aclTensor* probs = flip() ? nullptr : input(P, {T, K});
    const int64_t tokens = probs != nullptr ? T : N;
    switch (between(0, 3)) {
      case 0: {
        const aclDataType type = flip() ? ACL_INT8 : F;
        return CALL(MoeTokenPermute, input(type, {T, H}), experts(any_int()),
                    attribute(flip() ? M - N : M), flag(false), output(type, {M, H}),
                    ints_out({N}));
      }
      case 1:
        return CALL(MoeTokenPermuteGrad, in({M, H}), rows(), attribute(K), flag(false),
                    out({T, H}));
      case 2:
        return CALL(MoeTokenUnpermute, in({M, H}), rows(), probs, flag(false), array({1}),
                    out({tokens, H}));
      default:
        return CALL(MoeTokenUnpermuteGrad, in({M, H}), in({tokens, H}), rows(), probs, flag(false),
                    nullptr, out({M, H}), output(P, {T, K}));
    }
  }

  void permute_with_ep() {
    const int64_t start = between(0, N - M);
    aclIntArray* range = between(0, 3) == 3 ? nullptr : array({start, start + M});
    const aclDataType P = any_float();
    switch (between(0, 3)) {
      case 0:
        return CALL(MoeTokenPermuteWithEp, in({T, H}), experts(any_int()), maybe(in({T, K})), range,
                    attribute(M), flag(false), out({M, H}), ints_out({N}), out({M}));
      case 1:
        return CALL(MoeTokenPermuteWithEpGrad, in({M, H}), rows(), maybe(in({M})), attribute(K),
                    range, flag(false), out({T, H}), out({T, K}));
      case 2:
        return CALL(MoeTokenUnpermuteWithEp, in({M, H}), rows(), maybe(input(P, {T, K})),
                    attribute(K), range, flag(false), nullptr, out({T, H}));
      default:
        return CALL(MoeTokenUnpermuteWithEpGrad, in({T, H}), rows(), in({M, H}),
                    maybe(input(P, {T, K})), flag(false), nullptr, range, attribute(K), out({M, H}),
                    output(P, {T, K}));
    }
  }

  void routing_map() {
    const bool padded = flip();
    const int64_t R = padded ? E * C : N;
    const aclDataType P = any_float();
    aclTensor* map = input(pick({ACL_BOOL, ACL_INT8}), {T, E});
    aclTensor* probs = maybe(input(P, {T, E}));
    switch (between(0, 3)) {
      case 0:
        return CALL(MoeTokenPermuteWithRoutingMap, in({T, H}), map, probs, attribute(R),
                    flag(padded), out({R, H}), output(P, {R}), ints_out({R}));
      case 1:
        return CALL(MoeTokenPermuteWithRoutingMapGrad, in({R, H}), maybe(input(P, {R})),
                    indices({R}, padded ? T : R), map, attribute(E), attribute(T), flag(padded),
                    out({T, H}), output(P, {T, E}));
      case 2:
        return CALL(MoeTokenUnpermuteWithRoutingMap, in({R, H}), indices({R}, padded ? T : R), map,
                    probs, flag(padded), array({T, H}), out({T, H}), ints_out({R}), ints_out({R}),
                    output(P, {R}));
      default:
        return CALL(MoeTokenUnpermuteWithRoutingMapGrad, in({T, H}), indices({R}, R),
                    indices({R}, T), map, in({R, H}), probs, flag(padded), array({T, H}),
                    out({R, H}), output(P, {T, E}));
    }
  }

  void gating() {
    const int64_t groups = between(1, 8);
    const int64_t all = groups * E;
    switch (between(0, 2)) {
      case 0:
        return CALL(MoeGatingTopKSoftmax, in({T, all}), maybe(input(ACL_BOOL, {T})), attribute(K),
                    out({T, K}), ints_out({T, K}), ints_out({T, K}));
      case 1:
        return CALL(MoeGatingTopKSoftmaxV2, in({2, T, all}), maybe(input(ACL_BOOL, {2, T})),
                    attribute(K), mode(1), flip(), out({2, T, K}), ints_out({2, T, K}),
                    output(ACL_FLOAT, {2, T, all}));
      default:
        return CALL(MoeGatingTopK, in({T, all}), maybe(in({all})), attribute(K),
                    attribute(between(1, groups)), attribute(groups), mode(1), mode(1), mode(2),
                    flip(), pick({2.5, 1e300, 0.0}), pick({1e-20, 0.0, -1e300}), out({T, K}),
                    ints_out({T, K}), output(ACL_FLOAT, {T, all}));
    }
  }

  void init_routing() {
    const bool padded = flip();
    const Dims expanded = padded ? Dims{E, C, H} : Dims{M, H};
    switch (between(0, 2)) {
      case 0:
        return CALL(MoeInitRouting, in({T, H}), indices({T, K}, N), experts(), attribute(C),
                    out({C * K, H}), ints_out({N}), ints_out({N}));
      case 1:
        return CALL(MoeInitRoutingV2, in({T, H}), experts(), attribute(M), attribute(C),
                    attribute(E), attribute(padded), mode(2), flip(), out(expanded), ints_out({N}),
                    ints_out({E}), ints_out({E}));
      default:
        return CALL(MoeInitRoutingV2Grad, in(expanded), rows(), attribute(K), attribute(padded),
                    attribute(M), out({T, H}));
    }
  }

  void init_routing_v3() {
    const bool padded = flip();
    const int64_t first = flip() ? between(0, E - 1) : 0;
    const int64_t held = flip() ? between(1, E - first) : E - first;
    const int64_t quant = between(-1, 1);
    const int64_t counting = between(0, 2);
    const aclDataType type = between(0, 7) == 7 ? ACL_INT8 : F;
    const std::array scales{Dims{T}, Dims{1}, Dims{flip() ? held : 1, H}};
    aclTensor* scale = input(ACL_FLOAT, scales.at(quant + 1));
    CALL(MoeInitRoutingV3, input(type, {T, H}), experts(), quant == 0 ? scale : maybe(scale),
         quant == 0 ? input(ACL_FLOAT, {1}) : nullptr, attribute(padded ? -1 : M), attribute(C),
         attribute(E), attribute(padded), attribute(counting), flip(), attribute(quant),
         array({first, first + held}), mode(1),
         output(quant >= 0 || flip() ? ACL_INT8 : type, padded ? Dims{E, C, H} : Dims{M, H}),
         ints_out({N}), output(ACL_INT64, counting == 2 ? Dims{E, 2} : Dims{held}),
         output(ACL_FLOAT, {padded ? E * C : M}));
  }

  void finalize_routing() {
    const int64_t padded = between(0, 1);
    const auto expanded = [&](int64_t count) { return padded ? Dims{E, C, H} : Dims{count, H}; };
    switch (between(0, 2)) {
      case 0:
        return CALL(MoeFinalizeRouting, in({N, H}), in({T, H}), maybe(in({T, H})), in({E, H}),
                    in({T, K}), rows(), experts(), out({T, H}));
      case 1: {
        aclTensor* x1 = maybe(in({T, H}));
        return CALL(MoeFinalizeRoutingV2, in(expanded(N)), rows(), x1,
                    x1 != nullptr ? maybe(in({T, H})) : nullptr, maybe(in({E, H})),
                    maybe(input(any_float(), {T, K})), experts(),
                    attribute(padded + 2 * between(0, 1)), out({T, H}));
      }
      default:
        return CALL(MoeFinalizeRoutingV2Grad, in({T, H}), rows(), in(expanded(M)),
                    maybe(in({T, K})), experts(), maybe(in({E, H})), attribute(padded),
                    attribute(M), attribute(E), attribute(C), out(expanded(M)), out({T, K}));
    }
  }

  void regroup() {
    if (flip()) return CALL(MoeComputeExpertTokens, indices({N}, E), attribute(E), ints_out({E}));
    const aclDataType type = pick({ACL_FLOAT16, ACL_BF16, ACL_INT8});
    const aclDataType counts = any_int();
    CALL(MoeReRouting, input(type, {T, H}), indices({K, E}, between(1, 4), counts),
         maybe(input(ACL_FLOAT, {T})), attribute(1), attribute(0), output(type, {T, H}),
         output(ACL_FLOAT, {T}), ints_out({T}), output(counts, {E}));
  }
};

}  // namespace
}  // namespace anynpu::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  anynpu::fuzz::require(aclInit(nullptr) == ACL_SUCCESS && aclrtSetDevice(0) == ACL_SUCCESS);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  anynpu::fuzz::Case(data, size).run();
  return 0;
}
