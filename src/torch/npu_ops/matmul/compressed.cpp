#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {

const Operator kMatmulCompressDequant({
    .schema =
        "npu_matmul_compress_dequant(Tensor x1, Tensor x2, Tensor compress_index, Tensor bias, "
        "Tensor scale, *, Tensor? offsetW=None, int? offsetX=None) -> Tensor",
    .body =
        +[](Op& op) {
          op.unsupported("x2", true,
                         "as compressed weights, whose format is not published. Give the plain "
                         "int8 weights to npu_quant_matmul");
        },
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::matmul
