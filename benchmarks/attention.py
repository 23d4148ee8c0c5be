"""Attention under a mask on one device: autoshard's, beside torch's causal and masked calls and the plan's price.

    python benchmarks/attention.py                             # Llama-3 8B's heads, in under 30 s on a GPU
    python benchmarks/attention.py --shape 2 256 --heads 4 2   # also without a GPU

Times are milliseconds for one layer, forward and backward, with the host's work. Eight layers share each mask, and its
values change with every step. "causal" has no mask, so it computes something else unless the mask is all ones. "dense"
is scaled_dot_product_attention under the whole mask.
"""

import argparse
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import now
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import autoshard

LAYERS, WARM_UP, STEPS = 8, 2, 5


def apart(ids):
    positions = torch.arange(ids.shape[1], device=ids.device)
    return positions[:, None] - positions


def padding(ids):
    return (apart(ids) >= 0) & (ids > 0)[:, None, None]


def documents(ids):
    return ((apart(ids) >= 0) & (ids[:, :, None] == ids[:, None])).unsqueeze(1)


def window(ids):
    return padding(ids) & (apart(ids) < ids.shape[1] // 4)


def ones(rows, length):
    return torch.ones(rows, length, dtype=torch.int64)


def right_padded(rows, length):
    """The first row is full, and the others are at least half full."""
    lengths = torch.randint(length // 2, length, (rows, 1))
    lengths[0] = length
    return (torch.arange(length) < lengths).long()


def packed(rows, length):
    """About four documents in a row."""
    return (torch.rand(rows, length) < 3 / length).cumsum(1)


MASKS = {
    "ones": (padding, ones),
    "right padding": (padding, right_padded),
    "packed documents": (documents, packed),
    "window of a quarter": (window, ones),
}


class Layers(nn.Module):
    """Attention and nothing else. Heads follow positions in memory, as a projection leaves them."""

    def __init__(self, mask=None):
        super().__init__()
        self.mask = mask

    def forward(self, q, k, v, ids):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        mask = self.mask and self.mask(ids)
        for _ in range(LAYERS):
            q = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return q.transpose(1, 2)


class DenseLayers(Layers):
    """Repeats the KV heads as Transformers does under a mask, or torch might fall back to its math kernel."""

    def forward(self, q, k, v, ids):
        return super().forward(q, *(t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v)), ids)


def milliseconds(model, tensors, batches):
    times = []
    for ids in batches:
        start = now()
        torch.autograd.grad(model(*tensors, ids), tensors, tensors[0].detach())
        times.append(now() - start)
    return 1e3 * statistics.median(times[WARM_UP:]) / LAYERS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("ROWS", "LENGTH"), help="repeatable")
    parser.add_argument("--heads", type=int, nargs=2, default=(32, 8), metavar=("QUERY", "KV"))
    parser.add_argument("--width", type=int, default=128, help="of a head")
    args = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if device == "cuda":
        torch.cuda.set_device(0)
    mesh = init_device_mesh(device, (1,))
    torch.manual_seed(0)
    for rows, length in args.shape or [(8, 512), (4, 2048)]:
        columns = ("autoshard", "causal", "dense", "price", "over causal", "over dense", "over price")
        print(f"{f'{rows} x {length}':22}" + "".join(f"{column:>13}" for column in columns))
        shapes = [(rows, length, heads, args.width) for heads in (*args.heads, args.heads[1])]
        tensors = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        for name, (mask, draw) in MASKS.items():
            batches = [draw(rows, length).to(device) for _ in range(WARM_UP + STEPS)]
            model = autoshard.auto_parallelize(Layers(mask), mesh, backend="eager", check_inputs=False)
            ours, *others = (milliseconds(m, tensors, batches) for m in (model, Layers(), DenseLayers(mask)))
            others.append(1e3 * sum(span.time for span in model.plan.spans if span.kind == "attention") / LAYERS)
            figures = [f"{time:13.3f}" for time in (ours, *others)] + [f"{ours / time:13.2f}" for time in others]
            print(f"{name:22}" + "".join(figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
