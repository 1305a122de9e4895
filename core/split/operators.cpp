#include "split/operators.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace vramgov {
namespace {

// `names` are separated by spaces, and a trailing * matches any ending.
bool is_among(std::string_view name, std::string_view names) {
  while (!names.empty()) {
    const std::string_view entry = names.substr(0, names.find(' '));
    if (entry.ends_with('*') ? name.starts_with(entry.substr(0, entry.size() - 1))
                             : name == entry) {
      return true;
    }
    names.remove_prefix(std::min(entry.size() + 1, names.size()));
  }
  return false;
}

struct Members {
  Family family;
  std::string_view names;
};

constexpr std::array kFamilies{
    Members{Family::kFactory,
            "empty* new_empty* zeros* new_zeros ones* new_ones full* new_full scalar_tensor rand "
            "rand_like randn* randint* _efficientzerotensor"},
    Members{Family::kLiteral, "lift_fresh* arange"},
    Members{Family::kElementwise,
            "clone copy _to_copy cat stack repeat fill zero where masked_fill bernoulli normal "
            "uniform random exponential cauchy geometric log_normal poisson binomial "
            "_standard_gamma native_dropout gelu silu mish elu celu hardswish hardsigmoid hardtanh "
            "hardshrink softshrink softplus leaky_relu threshold log_sigmoid_forward "
            "rrelu_with_noise* _prelu_kernel floor_divide complex polar lerp rsub isinf isnan "
            "nan_to_num _conj_physical __and__ __or__ __xor__ __iand__ __ior__ __ixor__"},
    Members{Family::kAlongDims,
            "_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp amax "
            "amin aminmax argmax argmin max min any all prod var std var_mean std_mean logsumexp "
            "norm linalg_vector_norm linalg_cross count_nonzero sort topk kthvalue median mode "
            "flip roll glu _fft_r2c _fft_c2c _fft_c2r"},
    Members{Family::kSum, "sum nansum"},
    Members{Family::kMean, "mean"},
    Members{Family::kTrailing,
            "native_layer_norm _fused_rms_norm constant_pad_nd reflection_pad* replication_pad* "
            "tril triu _scaled_dot_product* _cdist_forward _euclidean_dist diag_embed multinomial "
            "linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet linalg_matrix_exp "
            "apex::fused_layer_norm_fwd apex::fused_layer_norm_affine_fwd "
            "apex::fused_rms_norm_fwd apex::fused_rms_norm_affine_fwd"},
    Members{Family::kAttention,
            "_flash_attention_forward _efficient_attention_forward "
            "flash_attn::_flash_attn_forward flash_attn_3::_flash_attn_forward"},
    Members{Family::kQuantized,
            "_int_mm _scaled_mm _weight_int8pack_mm _weight_int4pack_mm* bitsandbytes::gemm_4bit "
            "bitsandbytes::gemv_4bit bitsandbytes::int8_scaled_mm bitsandbytes::int8_linear_matmul "
            "bitsandbytes::int8_mm_dequant bitsandbytes::int8_vectorwise_quant "
            "bitsandbytes::int8_vectorwise_dequant"},
    Members{Family::kMixing,
            "bitsandbytes::quantize_* bitsandbytes::dequantize_* bitsandbytes::int8_double_quant "
            "bitsandbytes::int8_mixed_scaled_mm torchao::quantize_affine* "
            "torchao::dequantize_affine* torchao::choose_qparams_affine*"},
    Members{Family::kLeading,
            "convolution _convolution native_group_norm max_pool* max_unpool* avg_pool* "
            "_adaptive_avg_pool* adaptive_max_pool* upsample_* _upsample_* pixel_shuffle "
            "pixel_unshuffle channel_shuffle im2col col2im grid_sampler_* cudnn_grid_sampler "
            "affine_grid_generator cudnn_affine_grid_generator _thnn_fused_lstm_cell "
            "_thnn_fused_gru_cell _native_multi_head_attention _transformer_encoder_layer_fwd "
            "_trilinear"},
    Members{Family::kMatmul, "mm addmm bmm baddbmm mv addmv dot _addmm_activation"},
    Members{Family::kLoss,
            "mse_loss smooth_l1_loss huber_loss binary_cross_entropy* soft_margin_loss "
            "multi_margin_loss multilabel_margin_loss_forward"},
    Members{Family::kCountedLoss, "nll_loss_forward nll_loss2d_forward"},
    Members{Family::kBatchNorm,
            "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit* "
            "_batch_norm_no_update _batch_norm_with_update"},
    Members{Family::kRecurrent, "mkldnn_rnn_layer _cudnn_rnn"},
    Members{Family::kLookup, "isin bucketize searchsorted"},
    Members{Family::kEmbedding, "embedding"},
    Members{Family::kGather, "gather scatter scatter_add scatter_reduce"},
    Members{Family::kIndexSelect, "index_select index_add index_copy index_fill"},
    Members{Family::kIndex, "index _unsafe_index index_put _index_put_impl _unsafe_index_put"},
    Members{Family::kMaskedSelect, "masked_select"},
};

}  // namespace

Family family_of(const Operator& op) {
  if (is_among(op.name, "max min") && op.inputs.size() == 2) return Family::kElementwise;
  for (const auto& [family, names] : kFamilies) {
    if (is_among(op.name, names)) return family;
  }
  return op.pointwise ? Family::kElementwise : Family::kUnknown;
}

bool is_transparent(const std::string& name) {
  return name.find("::") == std::string::npos ||
         std::ranges::any_of(kFamilies,
                             [&](const Members& members) { return is_among(name, members.names); });
}

int trailing_dims(const Operator& op) {
  for (const auto& [name, values] : op.options) {
    if (name == "normalized_shape") return std::ssize(values);
    if (name == "pad" || name == "padding") return std::ssize(values) / 2;
  }
  return is_among(op.name, "multinomial diag_embed _cdist_forward _euclidean_dist") ? 1 : 2;
}

bool is_linear(const Operator& op, const std::vector<bool>& varies) {
  if (is_among(op.name, "_to_copy copy")) return op.outputs.at(0).number == Number::kFloating;
  if (is_among(op.name, "add sub rsub neg clone sum mean stack cat")) return true;
  if (is_among(op.name, "mul dot mv mm bmm")) return std::ranges::count(varies, true) == 1;
  const auto constant = [&](std::string_view name) {
    for (std::size_t i = 0; i < varies.size(); ++i) {
      if (varies[i] && op.inputs[i].name == name) return false;
    }
    return true;
  };
  if (op.name == "div") return constant("other") && !op.options.contains("rounding_mode");
  return is_among(op.name, "where masked_fill") && constant("condition") && constant("mask");
}

bool is_ordering(const Operator& op) { return is_among(op.name, "gt ge lt le"); }

bool has_open_shape(const Operator& op) {
  const bool takes_mask = std::ranges::any_of(op.inputs, [](const Argument& input) {
    return input.name == "indices" && input.tensor.number == Number::kBool;
  });
  return is_among(op.name, "nonzero masked_select unique* _unique*") ||
         (op.name == "index" && takes_mask);
}

bool is_range(const Operator& op) { return op.name == "arange"; }

}  // namespace vramgov
