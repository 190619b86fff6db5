"""What each kind of op can do to finite values. Names are those of ATen, such as `log_softmax`."""

from ..compat import nodes, saved
from ..tensors.readable import readable


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They only move values about, and their backward is their exact transpose.
LINEAR = names("""
    view unsafe_view reshape_alias alias clone lazy_clone expand repeat t transpose permute squeeze
    unsqueeze select slice split split_with_sizes unsafe_split unsafe_split_with_sizes unbind cat
    stack index index_select unsafe_index gather take masked_select as_strided diagonal diag_embed
    flip roll tril triu unfold im2col col2im constant_pad_nd pixel_shuffle pixel_unshuffle neg
    view_as_real view_as_complex conj max min topk sort median kthvalue embedding native_dropout
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_avg_pool2d
    avg_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d pack_padded_sequence
""")

# They can write a constant that the graph does not keep; -inf written this way is a mask.
FILLS = names("masked_fill where index_put index_put_impl index_fill scatter fill copy_slices")
ADDS_MASK = FILLS | names("add baddbmm")
SOFTMAXES = names("softmax log_softmax masked_softmax logsumexp")

# They can leave a value out, so a NaN before them may show only in the backward pass.
DISCARDS = FILLS | names("""
    index masked_select index_select gather nan_to_num nansum nanmedian clamp clamp_min clamp_max
    minimum maximum fmin fmax
""")

# They can give NaN or Inf, or have an infinite slope, at inputs of ordinary size.
SINGULAR = names("""
    sqrt rsqrt log log2 log10 log1p div reciprocal addcdiv pow exp exp2 expm1 sinh cosh tan acos
    asin acosh atanh atan2 angle hypot erfinv logit lgamma digamma polygamma xlogy special_entr
    special_xlog1py special_ndtri std var std_mean var_mean norm linalg_vector_norm dist cdist pdist
    euclidean_dist prod cumprod fmod remainder logsumexp logaddexp logcumsumexp ctc_loss
    cudnn_ctc_loss weight_norm_interface cholesky cholesky_solve cholesky_inverse linalg_cholesky_ex
    linalg_det linalg_slogdet linalg_eig linalg_eigh linalg_svd linalg_qr linalg_inv_ex linalg_pinv
    linalg_solve_ex linalg_solve_triangular linalg_lstsq linalg_matrix_exp standard_gamma
""")

PRODUCTS = names("mm addmm bmm convolution")


def can_fail(node: nodes.Node) -> bool:
    """Its op, or that op's backward, can give NaN or Inf from values of ordinary size."""
    name = nodes.op(node)
    if name == "pow":
        exponent = saved.settings(node).get("exponent")
        return not (isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0)
    if name == "div":  # a Python number is saved as a 64-bit scalar on the CPU
        divisor = readable(saved.tensors(node).get("other"))
        if divisor is not None and divisor.dim() == 0 and divisor.is_cpu:
            return divisor.element_size() < 8 or divisor.requires_grad or not divisor.item()
    return name in SINGULAR or nodes.is_opaque(node)


def op_of_aten(name: str) -> str:
    """`_log_softmax` gives `log_softmax`, and `div_` gives `div`."""
    return name.strip("_").removeprefix("foreach_")
