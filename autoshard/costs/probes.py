"""The small workloads that calibration times, each with the `Op` that the planner would price for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from autoshard.costs.work import Op

aten = torch.ops.aten


@dataclass(frozen=True)
class Microbenchmark:
    """A microbenchmark is a function `run` that does `count` ops, whose average is `op`."""

    op: Op
    count: int
    run: Callable[[], object]


class MicrobenchmarkSuite:
    """Builds the microbenchmarks for one device, from a random generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def suite(self, dtype: torch.dtype) -> list[Microbenchmark]:
        """Every kind of op, from sizes where its overhead rules to sizes where arithmetic or memory does."""
        side = 4 if self.device.type == "cuda" else 1
        # Rows, inputs and outputs. Those with few rows are bound by reading the weight.
        layers = [(64, 64, 64), (256, 128, 256), (512, 256, 1024), (512, 1024, 1024), (8, 1024, 2048), (32, 1024, 2048)]
        rows = [64 * side**2, 512 * side**2, 1536 * side**2, 4096 * side**2]
        return [
            self.linear(8, 16, 16, dtype),
            *(self.linear(m * side if m > 32 else m, k * side, n * side, dtype) for m, k, n in layers),
            *(self.pointwise(count, 256 * side, dtype) for count in (1, *rows)),
            *(self.other(count, 256 * side, dtype) for count in (1, *rows)),
            *(self.attention(length, 32 * side, dtype) for length in (4, 64 * side**2, 256 * side**2)),
            *(self.convolution(channels, size, dtype) for channels, size in ((8, 4), (64 * side, 16 * side))),
            *(self.optimizer(size) for size in (16, 2**16 * side**2, 2**20 * side**2)),
        ]

    def linear(self, rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Microbenchmark:
        """A linear layer's three products, since their speed depends on which operand is transposed."""
        x, grad = self._random(dtype, rows, inputs), self._random(dtype, rows, outputs)
        weight = self._random(dtype, outputs, inputs)
        op = Op("linear", 2 * rows * inputs * outputs, x.nbytes + weight.nbytes + grad.nbytes, dtype, "matmul")

        def product(left: torch.Tensor, right: torch.Tensor) -> object:
            # Views are priced at zero, so a matmul's overhead includes those that surround it in a graph.
            out = aten.mm.default(aten.view.default(left, left.shape), aten.t.default(right))
            return aten.view.default(out, out.shape)

        pairs = ((x, weight), (grad, weight.t()), (grad.t(), x.t()))
        return Microbenchmark(op, 3, lambda: [product(*pair) for pair in pairs])

    def pointwise(self, rows: int, width: int, dtype: torch.dtype) -> Microbenchmark:
        """A mix like a transformer block's."""
        x, y = self._random(dtype, rows, width), self._random(dtype, rows, width)

        def run() -> object:
            z = aten.mul.Tensor(aten.add.Tensor(x, y), y)
            z = aten.native_layer_norm.default(z, [width], None, None, 1e-5)[0]
            z = aten.silu_backward.default(aten.silu.default(z), x)
            z = aten.clone.default(aten.mul.Tensor(z, 0.5))
            return aten.sum.dim_IntList(z, [0])

        # The eight ops read or write 18 tensors of this size.
        return Microbenchmark(Op("pointwise", 0, 18 * x.nbytes // 8, dtype, "pointwise"), 8, run)

    def other(self, rows: int, width: int, dtype: torch.dtype) -> Microbenchmark:
        """An embedding lookup and its gradient."""
        table = self._random(dtype, rows, width)
        index = torch.randperm(rows, generator=self.generator, device=self.device)

        def run() -> object:
            return aten.embedding_dense_backward.default(aten.embedding.default(table, index), index, rows, -1, False)

        return Microbenchmark(Op("embedding", 0, 2 * table.nbytes, dtype, "other"), 2, run)

    def attention(self, length: int, head_size: int, dtype: torch.dtype) -> Microbenchmark:
        """Causal attention over 8 heads: two products forward and five backward, each counted at half."""
        query, key, value = (self._random(dtype, 2, 4, length, head_size).requires_grad_() for _ in range(3))

        def run() -> object:
            out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            return torch.autograd.grad(out, (query, key, value), out)

        return Microbenchmark(
            Op("attention", 7 * length * query.numel() // 2, 6 * query.nbytes, dtype, "attention"), 2, run
        )

    def convolution(self, channels: int, size: int, dtype: torch.dtype) -> Microbenchmark:
        """A 3 by 3 convolution: one product forward and two backward."""
        x = self._random(dtype, 4, channels, size, size).requires_grad_()
        weight = self._random(dtype, channels, channels, 3, 3).requires_grad_()

        def run() -> object:
            out = torch.nn.functional.conv2d(x, weight, padding=1)
            return torch.autograd.grad(out, (x, weight), out)

        op = Op("convolution", 27 * channels * x.numel(), 3 * x.nbytes + weight.nbytes, dtype, "convolution")
        return Microbenchmark(op, 2, run)

    def optimizer(self, size: int) -> Microbenchmark:
        """AdamW reads a parameter, its gradient and two moments, and writes three of the four."""
        parameters = [self._random(torch.float32, size) for _ in range(16 if size < 2**20 else 3)]
        for parameter in parameters:
            parameter.grad = self._random(torch.float32, size)
        op = Op("optimizer_step", 0, 7 * parameters[0].nbytes, torch.float32, "optimizer")
        return Microbenchmark(op, len(parameters), torch.optim.AdamW(parameters).step)

    def _random(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, generator=self.generator, device=self.device)
