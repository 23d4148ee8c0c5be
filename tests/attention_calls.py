"""For tests of masked attention: a CPU stand-in for the variable-length kernel, and a record of kernel calls."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoshard.kernels import attention, mask_spans, tiled_attention, varlen_attention


def _sequences(q, k, query_offsets, key_offsets, most_queries, most_keys, causal, scale, left, right):
    """Gives each sequence's queries, keys and scores. It treats the window's sides as flash attention's source does."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and most_queries > 1
    assert (query_offsets[-1], key_offsets[-1]) == (len(q), len(k))
    left, right = (-1 if side >= most_keys else side for side in (left, 0 if causal else right))
    if (left, right) not in ((-1, -1), (-1, 0)):
        left, right = (most_keys if side < 0 else side for side in (left, right))
    for ends in zip(*(itertools.pairwise(offsets.tolist()) for offsets in (query_offsets, key_offsets)), strict=True):
        queries, keys = (slice(*pair) for pair in ends)
        count, length = len(q[queries]), len(k[keys])
        assert 0 < count <= most_queries and 0 < length <= most_keys
        ahead = torch.arange(length) - torch.arange(length - count, length)[:, None]
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        scores = torch.einsum("qhw,khw->hqk", q[queries], k[keys]) * scale
        yield queries, keys, scores.masked_fill(hidden, -torch.inf)


def _kept(weights, p):
    return torch.rand(weights.shape).ge(p).to(weights.dtype) / (1 - p) if p else 1


def _forward(q, k, v, *rest, scale, window_size_left, window_size_right):
    *lengths, p, causal, _ = rest
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q))
    for queries, keys, scores in _sequences(q, k, *lengths, causal, scale, window_size_left, window_size_right):
        out[queries] = torch.einsum("hqk,khw->qhw", scores.softmax(-1) * _kept(scores, p), v[keys])
        lse[:, queries] = scores.logsumexp(-1)
    return out, lse, *attention.FUSED["flash"].state(q.device, 0, 0), q.new_empty(0)


def _backward(grad, q, k, v, out, lse, *rest, scale, window_size_left, window_size_right):
    *lengths, p, causal, _, _ = rest
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    group = q.shape[1] // k.shape[1]
    k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))
    d_q, d_k, d_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    for queries, keys, scores in _sequences(q, k, *lengths, causal, scale, window_size_left, window_size_right):
        weights, kept = (scores - lse[:, queries, None]).exp(), _kept(scores, p)
        d_v[keys] = torch.einsum("hqk,qhw->khw", weights * kept, grad[queries])
        products = torch.einsum("qhw,khw->hqk", grad[queries], v[keys]) * kept
        d_scores = scale * weights * (products - (grad[queries] * out[queries]).sum(-1).T[..., None])
        d_q[queries] = torch.einsum("hqk,khw->qhw", d_scores, k[keys])
        d_k[keys] = torch.einsum("hqk,qhw->khw", d_scores, q[queries])
    return d_q, *(tensor.unflatten(1, (-1, group)).sum(2) for tensor in (d_k, d_v))


@contextlib.contextmanager
def varlen_on_cpu(enabled=True):
    """Masked attention then takes the paths of a GPU that has flash attention."""
    if not enabled:
        yield
        return
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(tiled_attention, "takes_sequences", return_value=True),
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


class Call(NamedTuple):
    """One call of a kernel in forward."""

    kind: str  # "causal", "plain", "masked" or "varlen"
    kernel: str
    rows: int
    queries: int
    keys: int


@contextlib.contextmanager
def kernel_calls():
    """Gives a list that fills with the calls that forward ops make, also those that backward recomputes."""
    calls, run, names = [], attention.run_forward, {kernel: name for name, kernel in attention.FUSED.items()}

    def noting(kernel, call):
        if call.sequences:
            calls.append(Call("varlen", "flash", 1, len(call.q), len(call.k)))
        else:
            kind = "masked" if call.mask is not None else "causal" if call.is_causal else "plain"
            calls.append(Call(kind, names.get(kernel, "math"), len(call.q), call.q.shape[2], call.k.shape[2]))
        return run(kernel, call)

    with (
        mock.patch.object(attention, "run_forward", noting),
        mock.patch.object(varlen_attention, "run_forward", noting),
    ):
        yield calls


def kinds(calls):
    return [call.kind for call in calls]


class HostReads(TorchDispatchMode):
    """Counts the ops that would wait for a GPU in order to read masks."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        known = set(mask_spans._constants)
        result = func(*args, **(kwargs or {}))
        self.count += func is mask_spans.READ or not known.issuperset(mask_spans._constants)
        return result
