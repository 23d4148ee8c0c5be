"""Calls on which the rules and the decompositions are checked. Sizes of 12 divide on every mesh of the oracle."""

import torch

from autoshard import kernels as kernels
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Value
from autoshard.graph.loop import FIRST_COUNT, Affine, Loop, WindowAccess, WindowPart
from autoshard.kernels.loop import LOOP, encode

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)
LINALG = "linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet linalg_lu_factor_ex linalg_matrix_exp"


def f(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=generator)


def ints(limit, *shape, low=0):
    return torch.randint(low, limit, shape, generator=generator)


def flags(*shape):
    return ints(2, *shape).bool()


def counting(shape, along):
    """An index that capture would know to be an arange."""
    tensor = torch.arange(shape[along]).reshape([-1] + [1] * (len(shape) - along - 1)).expand(shape)
    tensor.counts_along = along
    return tensor


def op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def calls(names, *args, **kwargs):
    return [(op(name), args, kwargs) for name in names.split()]


def pointwise():
    x, y, row = f(6, 4), f(6, 4), f(4)
    yield from calls("neg clone hardswish exp", x)
    yield from calls("_conj conj_physical view_as_real", f(6, 4, dtype=torch.complex128))
    yield from calls("add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor floor_divide copy", x, f(6, 1))
    yield from calls("complex polar _prelu_kernel", x, row[None])
    yield from calls("_prelu_kernel_backward", x, y, row[None])
    yield from calls("add.Tensor", x, row, alpha=3)
    yield from calls("add.Tensor mul.Tensor div.Tensor", ints(9, 6, 4), ints(9, 4, low=1))
    yield from calls("add.Tensor mul.Tensor", flags(6, 4), flags(4))
    for scalar in (0, 2.5, torch.inf):
        yield from calls("add.Tensor add.Scalar sub.Scalar rsub.Scalar mul.Tensor mul.Scalar div.Scalar", x, scalar)
        yield from calls("masked_fill.Scalar", x, flags(4), scalar)
    yield from calls("floor_divide.Scalar", x, 0.3)
    for mode in (None, "floor", "trunc"):
        yield from calls("div.Tensor_mode", x, row, rounding_mode=mode)
        yield from calls("div.Scalar_mode", x, 0.3, rounding_mode=mode)
    for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.bool):
        yield from calls("_to_copy", x.float(), dtype=dtype)
        yield from calls("copy", x.to(dtype), y)
    yield from calls("__and__.Tensor __or__.Tensor", flags(6, 4), flags(4))
    yield from calls("__and__.Scalar __or__.Scalar isin.Tensor_Scalar", ints(9, 6, 4), 3)
    yield from calls("gelu_backward hardsigmoid_backward hardswish_backward mish_backward", x, y)
    yield from calls("sigmoid_backward silu_backward tanh_backward", x, y)
    yield from calls("hardshrink_backward softshrink_backward threshold_backward", x, y, 0.5)
    yield from calls("hardtanh_backward softplus_backward", x, y, 0.5, 1.0)
    yield from calls("elu_backward", x, 1.0, 1.0, 1.0, False, y)
    yield from calls("leaky_relu_backward", x, y, 0.1, False)
    yield from calls("native_dropout_backward", x, flags(6, 4), 2.0)
    yield from calls("where.self", flags(6, 1), x, f())
    yield from calls("masked_fill.Tensor", x, flags(4), f())
    yield from calls("fill.Tensor", x, f())


def reductions():
    x = f(6, 4, 2)
    yield from calls("sum mean max min median prod argmax argmin aminmax nansum amax", x)
    yield from calls("sum", flags(6, 4))
    yield from calls("sum mean amax", f())
    yield from calls("sum.dim_IntList", x, [0], dtype=torch.int64)
    yield from calls("sum.dim_IntList", flags(6, 4), [0], dtype=torch.bool)
    yield from calls("amax", flags(6, 4), [0])
    for keep in (False, True):
        yield from calls("sum.dim_IntList mean.dim amax amin", x, [0, -1], keep)
        yield from calls("max.dim min.dim argmax prod.dim_int median.dim nanmedian.dim mode", x, 1, keep)
        yield from calls("all.dim any.dim", flags(6, 2), 1, keep)
    for dims in (None, [], [1]):
        yield from calls("all.dims any.dims", flags(6, 2), dims)
        yield from calls("sum.dim_IntList", f(6, 2), dims)
    yield from calls("cumsum cumprod logcumsumexp cummax cummin sort _safe_softmax", x, 1)
    yield from calls("cumsum", flags(6, 4), -1)
    yield from calls("sort.stable", ints(3, 6, 4), stable=True, dim=0)
    for k in (1, 2, 4):
        yield from calls("topk kthvalue", x, k, 1)
    yield from calls("_softmax", x, -2, False)
    yield from calls("_softmax_backward_data", x, f(6, 4, 2), 1, x.dtype)
    yield from calls("histc", x, 4, -1, 1)
    yield from calls("histc", x, 4)
    lengths = ints(5, 6, low=2), ints(3, 6, low=1)
    for targets in (ints(3, 6, 2, low=1), ints(3, int(lengths[1].sum()), low=1)):
        yield torch.ops.autoshard.ctc_loss.default, (f(4, 6, 3).log_softmax(2), targets, *lengths, 0, True), {}
    yield from calls("_fft_r2c", x, [1], 0, True)
    yield from calls("_fft_c2c", x.cdouble(), [1], 0, True)
    yield from calls("_fft_c2r", torch.fft.rfft(x, dim=1), [1], 0, 4)
    yield from calls("searchsorted.Tensor", f(6).sort()[0], x)
    yield from calls("searchsorted.Tensor", f(6, 4).sort()[0], f(6, 2))
    yield from calls("bucketize.Tensor isin.Tensor_Tensor", ints(9, 6, 4), torch.tensor([1, 4, 5, 7]))


def views():
    x = f(4, 6, 2)
    for shape in ([24, 2], [4, 12], [48], [2, 2, 12], [6, 8], [4, 1, 3, 4]):
        yield from calls("reshape", x, shape)
    yield from calls("permute", x, [2, 0, -2])
    yield from calls("expand", f(6, 1), [2, 6, 4])
    yield from calls("view.dtype", x, torch.int64)
    yield from calls("view.dtype", x, torch.int32)
    yield from calls("view_as_complex", x)


def slices():
    x, wide = f(4, 6, 2), f(2, 48)
    for span in ((12, 36, 1), (-24, None, 1), (None, 2**63 - 1, 1), (1, 7, 1), (0, 24, 2), (12, 13, 1), (24, 12, 1)):
        piece = f(*aten.slice.Tensor(wide, 1, *span).shape)
        yield from calls("slice.Tensor", wide, -1, *span)
        yield from calls("slice_scatter", wide, piece, 1, *span)
        yield from calls("slice_backward", piece, [2, 48], 1, span[0] or 0, span[1] or 48, span[2])
    yield from calls("slice.Tensor", x)
    for size in (12, 36, 5, 100):
        yield from calls("split.Tensor unsafe_split.Tensor", wide, size, 1)
    yield from calls("split_with_sizes unsafe_split_with_sizes", wide, [24, 12, 0, 12], -1)
    yield from calls("cat", [f(2, 24), f(0), f(2, 12), f(2, 0)], -1)
    yield from calls("cat", [f(1, 6), f(4, 6).float()])
    yield from calls("cat", [f(0), f(4), f(8)])
    for pad in ([12, 24], [0, 0, 2, 0], [-12, 0, 1, 1]):
        yield from calls("constant_pad_nd", wide, pad)
        yield from calls("constant_pad_nd", wide, pad, 1.0)
    yield from calls("select.int", x, 1, -2)
    yield from calls("unbind.int", x, -1)
    yield from calls("stack", [f(6, 4), f(6, 4)], -2)
    yield from calls("select_scatter", x, f(4, 2), 1, 3)
    yield from calls("select_backward", f(4, 2), [4, 6, 2], 1, 3)
    yield from calls("diagonal", x, 0, 0, 2)
    yield from calls("diagonal_backward", f(6, 2), [4, 6, 2], 0, 0, 2)
    yield from calls("diagonal_scatter", x, f(6, 2), 0, 0, 2)
    yield from calls("unfold", x, 1, 2, 2)
    yield from calls("unfold_backward", f(4, 3, 2, 2), [4, 6, 2], 1, 2, 2)
    yield from calls("flip", x, [1])
    yield from calls("roll", x, [1], [-2])
    yield from calls("roll", x, [5])
    yield from calls("tril triu", x, 1)
    yield from calls("repeat", f(6, 1), [2, 4, 3])


def indexing():
    x = f(6, 4, 2)
    rows, mask = counting((6, 1), 0), flags(6, 4)
    for indices in (
        [ints(6, 4, low=-6)],
        [None, ints(4, 6, 2)],
        [ints(6, 2, 1), None, ints(2, 6)],
        [rows, ints(4, 6, 2)],
        [rows, counting((4,), 0)],
        [counting((6, 2), 0), None, counting((2,), 0)],
        [counting((4,), 0), counting((4,), 0)],
        [None, ints(4)],
    ):
        picked = aten.index.Tensor(x, indices)
        yield from calls("index.Tensor", x, indices)
        yield from calls("index_put", x, indices, f(*picked.shape), True)
        yield from calls("index_put", x, indices, picked * 2)
    yield from calls("index.Tensor _unsafe_index.Tensor", f(6, 6), [counting((6,), 0), counting((6,), 0)])
    yield from calls("index_put _unsafe_index_put", x, [ints(6, 12)], f(2), True)
    yield from calls("index_put", x, [rows, ints(4, 6, 2)], f())
    yield from calls("index_put", x, [mask], f())
    yield from calls("index_put", x, [None, mask[0]], f(6, 1, 2), True)
    for index in (ints(4, 6), counting((4,), 0), counting((2,), 0), ints(4)):
        yield from calls("index_select", x, 1, index)
        yield from calls("index_add", x, 1, index, f(6, index.numel(), 2), alpha=2)
        yield from calls("index_fill.int_Scalar", x, 1, index, 3.0)
        yield from calls("index_fill.int_Tensor", x, 1, index, f())
    yield from calls("index_copy", x, 0, torch.tensor([4, 1, 0, 2]), f(4, 4, 2))
    yield from calls("index_copy", x, 0, counting((6,), 0), f(6, 4, 2))
    table = f(4, 12)
    for index in (ints(12, 4, 6), ints(12, 4, 1), ints(12, 2, 2), ints(12, 1, 2)):
        yield from calls("gather", table, -1, index)
        yield from calls("scatter_add", table, 1, index, f(*index.shape))
    yield from calls("gather", flags(4, 12), 1, ints(12, 4, 6))
    yield from calls("scatter_add", table, 1, ints(12, 4, 2), f(4, 6))
    distinct = f(4, 12).argsort(1)[:, :6]
    yield from calls("scatter.src", table, 1, distinct, f(4, 6))
    yield from calls("scatter.value", table, 1, distinct, 2.0)
    yield from calls("scatter.reduce", table, 1, distinct, f(4, 6), reduce="add")
    yield from calls("scatter.value_reduce", table, 1, distinct, 2.0, reduce="multiply")
    yield from calls("scatter_reduce.two", table, 1, ints(12, 4, 6), f(4, 6), "amax")
    for padding in (-1, 0, 7):
        tokens = torch.arange(24).remainder(12).reshape(6, 4)
        yield from calls("embedding", f(12, 2), tokens.int(), padding)
        yield from calls("embedding_dense_backward", f(6, 4, 2), tokens, 12, padding, False)


def factories():
    x = f(6, 4).sigmoid()
    yield from calls("full", [6, 4], 0.0) + calls("full", [6, 4], 2) + calls("full", [6], False)
    yield from calls("arange eye randperm", 6) + calls("arange.start eye.m tril_indices triu_indices", 2, 6)
    yield from calls("arange.start_step linspace logspace", 0, 6, 2)
    yield torch.ops.autoshard.dropout_mask.default, ([6, 4], 0.5), {"device": torch.device("cpu")}
    yield from calls("rand randn", [6, 4]) + calls("randint", 5, [6, 4]) + calls("randint.low", 1, 5, [6, 4])
    yield from calls("bernoulli cauchy exponential log_normal normal_functional poisson uniform", x)
    yield from calls("rand_like randn_like normal.Tensor_float", x) + calls("bernoulli.p geometric", x, 0.5)
    yield from calls("bernoulli.Tensor normal.Tensor_Tensor", x, x) + calls("normal.float_Tensor", 0.0, x)
    yield from calls("randint_like multinomial", x, 2) + calls("randint_like.low_dtype", x, 1, 5)


def norms():
    x = f(6, 4, 2)
    for shape in ([2], [4, 2]):
        for weight in (f(*shape), None):
            _, mean, rstd = aten.native_layer_norm(x, shape, weight, weight, 1e-5)
            wanted = [True, weight is not None, weight is not None]
            yield from calls("native_layer_norm", x, shape, weight, weight, 1e-5)
            yield from calls("native_layer_norm_backward", f(6, 4, 2), x, shape, mean, rstd, weight, weight, wanted)
    yield from calls("native_layer_norm_backward", x, x, [4, 2], mean, rstd, f(4, 2), f(4, 2), [False, True, False])
    for x, groups, weight in ((f(4, 12, 2, 2), 6, f(12)), (f(6, 4), 1, f(4)), (f(1, 4, 3), 4, None)):
        sizes = *x.shape[:2], x[0, 0].numel(), groups
        _, mean, rstd = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
        wanted = [True, weight is not None, weight is not None]
        yield from calls("native_group_norm", x, weight, weight, *sizes, 1e-5)
        yield from calls("native_group_norm_backward", f(*x.shape), x, mean, rstd, weight, *sizes, wanted)
    for v, g, dim in ((f(6, 4), f(6, 1), 0), (f(2, 2, 6), f(1, 1, 6), 2)):
        yield from calls("_weight_norm_interface", v, g, dim)
        yield from calls(
            "_weight_norm_interface_backward", f(*v.shape), v, g, aten._weight_norm_interface(v, g, dim)[1], dim
        )


def convolutions():
    for x, weight, transposed, groups in (
        (f(2, 6, 4, 4), f(4, 6, 3, 3), False, 1),
        (f(2, 6, 4), f(6, 4, 3), True, 1),
        (f(2, 8, 4), f(12, 2, 3), False, 4),
        (f(2, 4, 3, 3), f(4, 3, 1, 1), True, 2),
        (f(3, 6, 4), f(6, 1, 2), False, 6),
        (f(2, 1, 2, 2, 2), f(2, 1, 1, 1, 1), False, 1),
    ):
        options = *([value] * (x.ndim - 2) for value in (2, 1, 1)), transposed, [0] * (x.ndim - 2), groups
        grad = f(*aten.convolution(x, weight, None, *options).shape)
        for bias in (None, f(grad.shape[1])):
            yield from calls("convolution", x, weight, bias, *options)
        for wanted in ([True, True, True], [False, True, False]):
            yield from calls("convolution_backward", grad, x, weight, [grad.shape[1]], *options, wanted)


def images():
    for n in (1, 2, 3):
        x, two, three = f(2, 6, *[4] * n), [2] * n, [3] * n
        for name in (f"reflection_pad{n}d", f"replication_pad{n}d"):
            yield from calls(name, x, [1, 1] * n) + calls(f"{name}_backward", f(2, 6, *[6] * n), x, [1, 1] * n)
        smooth = ["upsample_linear1d", "upsample_bilinear2d upsample_bicubic2d", "upsample_trilinear3d"][n - 1].split()
        smooth += [f"_{name}_aa" for name in smooth if n == 2]
        for name in (*smooth, f"upsample_nearest{n}d", f"_upsample_nearest_exact{n}d"):
            corners = [False] * (name in smooth)
            yield from calls(name, x, three, *corners)
            yield from calls(f"{name}_backward", f(2, 6, *three), three, list(x.shape), *corners)
        if n == 1:
            continue
        grad, window = f(2, 6, *two), (two, two, [0] * n)
        indices = op(f"adaptive_max_pool{n}d")(x, two)[1]
        yield from calls(f"avg_pool{n}d _adaptive_avg_pool{n}d adaptive_max_pool{n}d max_pool{n}d_with_indices", x, two)
        yield from calls(f"avg_pool{n}d max_pool{n}d_with_indices", x[0], two)
        yield from calls(f"avg_pool{n}d_backward", grad, x, *window, False, True, None)
        yield from calls(f"_adaptive_avg_pool{n}d_backward", grad, x)
        yield from calls(f"adaptive_max_pool{n}d_backward", grad, x, indices)
        yield from calls(f"max_pool{n}d_with_indices_backward", grad, x, *window, [1] * n, False, indices)
        yield from calls(f"max_unpool{n}d", grad, indices, [4] * n, *(window[1:] if n == 3 else ()))
        yield from calls(f"grid_sampler_{n}d", x, f(2, *two, n), 0, 0, False)
        yield from calls(f"grid_sampler_{n}d_backward", grad, x, f(2, *two, n), 0, 0, False, [True, True])
    yield from calls("pixel_shuffle pixel_unshuffle", f(6, 4, 2, 2), 2)
    yield from calls("im2col", f(6, 1, 4, 4), [2, 2], [1, 1], [0, 0], [2, 2])
    yield from calls("col2im", f(6, 4, 4), [4, 4], [2, 2], [1, 1], [0, 0], [2, 2])


def products():
    yield from calls("mm", f(6, 4), f(4, 2)) + calls("bmm", f(2, 3, 4), f(2, 4, 2))
    for bias in (f(2), f(6, 1), f()):
        yield from calls("addmm", bias, f(6, 4), f(4, 2), beta=2, alpha=3)
    yield from calls("baddbmm", f(2, 1, 2), f(2, 3, 4), f(2, 4, 2))
    yield from calls("dot vdot", f(12), f(12)) + calls("mv", f(6, 4), f(4))
    narrow = ints(5, 6, 32).to(torch.float8_e4m3fn), ints(5, 32, 32).to(torch.float8_e4m3fn).t()
    yield from calls("_scaled_mm", *narrow, torch.tensor(0.5), torch.tensor(2.0), None, None, torch.float32)
    yield from calls("_int_mm", ints(9, 6, 4).char(), ints(9, 4, 2).char())
    yield from calls("_trilinear", f(6, 2), f(4, 2, 3), f(6, 3), [1, 3], [0], [1, 2], [2, 3])
    left, right = f(2, 6, 3), f(2, 4, 3)
    yield from calls("_cdist_forward", left, right, 1.0, None)
    yield from calls("_cdist_backward", f(2, 6, 4), left, right, 2.0, torch.cdist(left, right))
    square = (x := f(6, 2, 2)) @ x.mT + torch.eye(2)
    yield from calls(LINALG + " cholesky_inverse linalg_qr _linalg_svd _linalg_eigh", square) + calls(
        "_linalg_svd", x, False, False
    )
    yield from calls("_linalg_det", f(6, 0, 0))
    for other in (x, x[0]):
        yield from calls("_linalg_solve_ex cholesky_solve", square, other + 3 * torch.eye(2))
        yield from calls("linalg_solve_triangular", square, other, upper=True)
    yield from calls("linalg_lu_solve", *torch.linalg.lu_factor(square), x)


def experts():
    import transformers.integrations.moe  # noqa: F401

    offsets = torch.tensor([5, 5, 38, 48], dtype=torch.int32)
    rows, weights, grad = f(48, 8).float(), f(4, 8, 8).float(), f(48, 8).float()
    yield from calls("_grouped_mm", rows, weights, offsets) + calls("_grouped_mm", weights, rows.T, offsets)
    yield from calls("_grouped_mm", rows.T, grad, offsets) + calls("_grouped_mm", weights, weights)
    yield torch.ops.transformers.grouped_mm_fallback.default, (rows, weights, offsets), {}
    yield torch.ops.autoshard.grouped_mm_backward.default, (rows, weights, offsets, grad), {}
    if hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        yield torch.ops.transformers.grouped_mm_fallback_backward.default, (rows, weights, offsets, grad), {}


def attention():
    ops = torch.ops.autoshard
    for heads, mask, causal in ((4, None, True), (2, f(2, 1, 6, 4), False), (1, f(1, 4, 1, 4), False), (2, None, True)):
        tensors = f(2, 4, 6, 2), f(2, heads, 4, 2), f(2, heads, 4, 2), mask
        options = 0.0, causal, 0.5
        saved = ops.attention(*tensors, *options)
        yield ops.attention.default, (*tensors, *options), {}
        yield ops.attention_backward.default, (f(2, 4, 6, 2), *tensors, *saved, *options, mask is not None), {}


def loops():
    """A state of rows and heads that meets a matrix in each step, with the sum that the matrix's gradient would be."""
    device, step = torch.device("cpu"), (WindowPart(1, Affine(1, -FIRST_COUNT)),)

    def value(*shape):
        return Value(shape, torch.float64, device)

    x, start, matrix, state, out, total = (
        value(*shape) for shape in ((4, 3, 4, 2), (4, 4, 2), (2, 2), (4, 4, 2), (4, 3, 4, 2), (2, 2))
    )
    reads = [
        WindowAccess(x, step, value(4, 4, 2)),
        WindowAccess(state, (), value(4, 4, 2)),
        WindowAccess(matrix, (), value(2, 2)),
    ]
    body = GraphBuilder(device)
    rows = body.reshape(body.op(aten.add.Tensor, reads[0].value, reads[1].value), (16, 2))
    new = body.reshape(body.op(aten.mm.default, rows, reads[2].value), (4, 4, 2))
    term = body.op(aten.mul.Tensor, body.op(aten.mm.default, body.permute(rows, (1, 0)), rows), 2)
    writes = [WindowAccess(state, (), new), WindowAccess(out, step, new), WindowAccess(total, (), term, adds=True)]
    counters = range(FIRST_COUNT, FIRST_COUNT + 3)
    text, _ = encode(
        Loop(counters, 0, [x, start, matrix], [state, out, total], {state: start}, reads, body.nodes, writes)
    )
    yield LOOP, (text, [f(4, 3, 4, 2), f(4, 4, 2), f(2, 2)], []), {}


FAMILIES = (
    pointwise, reductions, views, slices, indexing, factories, norms, convolutions, images, products, experts,
    attention, loops,
)  # fmt: skip
SAMPLES = {}
for family in FAMILIES:
    for target, *call in family():
        SAMPLES.setdefault(target, []).append(call)
