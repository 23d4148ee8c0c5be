"""After the one symbolic trace, images of further sizes need no trace and no compilation."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autoshard._torch import inductor
from tests.twins import FreeLinks, Net, beside_ddp, close, on_ranks, parallelize, place, quiet, step_both, train_both


def resized(mode, **how):
    return Net(lambda m, x: F.interpolate(x, mode=mode, **how))


def head(dims):
    return getattr(nn, f"AdaptiveAvgPool{dims}d")(1), nn.Flatten(), nn.Linear(4, 2)


def unet():
    def forward(m, x):
        skip = m.first(x).relu()
        low = m.down(F.max_pool2d(skip, 2))
        return m.last(torch.cat([skip, F.interpolate(low, size=skip.shape[2:], mode="bilinear")], 1))

    return Net(
        forward, first=nn.Conv2d(2, 4, 3, padding=1), down=nn.Conv2d(4, 4, 3, padding=1), last=nn.Conv2d(8, 2, 1)
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))

    def forward(self, x):
        return x + self.net(x)


# By name: the number of spatial dimensions, and the layers.
NETWORKS = {
    "adaptive average": (2, lambda: [nn.Conv2d(2, 4, 3), nn.AdaptiveAvgPool2d((3, 4)), nn.Flatten(), nn.Linear(48, 2)]),
    "classifier": (
        2,
        lambda: [
            nn.Conv2d(2, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 3, stride=2, padding=1),
            *head(2),
        ],
    ),
    "blocks": (
        2,
        lambda: [nn.Conv2d(2, 4, 3, stride=2), Residual(), Residual(), nn.MaxPool2d(3, 2, 1), Residual(), *head(2)],
    ),
    "transposed and grouped": (
        2,
        lambda: [
            nn.Conv2d(2, 4, 3, 2, groups=2),
            nn.GroupNorm(2, 4),
            nn.ConvTranspose2d(4, 4, 4, 2, 1),
            nn.Conv2d(4, 4, 3, dilation=2, groups=4),
            nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2),
        ],
    ),
    "average pools": (
        2,
        lambda: [
            nn.Conv2d(2, 4, 1),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.InstanceNorm2d(4, affine=True),
        ],
    ),
    "rounding up": (
        2,
        lambda: [nn.Conv2d(2, 4, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2, ceil_mode=True)],
    ),
    "adaptive maximum": (2, lambda: [nn.Conv2d(2, 4, 3), nn.AdaptiveMaxPool2d((3, 4)), nn.Flatten(), nn.Linear(48, 2)]),
    "global maximum": (2, lambda: [nn.Conv2d(2, 4, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2)]),
    "padding": (
        2,
        lambda: [
            nn.Conv2d(2, 4, 4, padding="same"),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
            nn.ReplicationPad2d(1),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
            nn.ZeroPad2d(1),
        ],
    ),
    "by a factor": (
        2,
        lambda: [
            nn.Conv2d(2, 4, 3, 2),
            nn.Upsample(scale_factor=2),
            resized("bilinear", scale_factor=2),
            nn.PixelShuffle(2),
        ],
    ),
    "by a fraction": (
        2,
        lambda: [nn.Conv2d(2, 4, 3), resized("bicubic", scale_factor=1.5), resized("nearest-exact", scale_factor=0.6)],
    ),
    "antialiased": (2, lambda: [nn.Conv2d(2, 4, 3), resized("bicubic", scale_factor=0.5, antialias=True)]),
    "to a size": (
        2,
        lambda: [nn.Conv2d(2, 4, 3), resized("bilinear", size=(16, 20), align_corners=True), nn.Conv2d(4, 2, 1)],
    ),
    "nearest to a size": (2, lambda: [nn.Conv2d(2, 4, 3), resized("nearest", size=(16, 20)), nn.Conv2d(4, 2, 1)]),
    "unet": (2, lambda: [unet()]),
    "sound": (
        1,
        lambda: [
            nn.Conv1d(2, 4, 3, 2),
            nn.BatchNorm1d(4),
            nn.MaxPool1d(2),
            nn.ConvTranspose1d(4, 4, 3, 2),
            nn.GroupNorm(2, 4),
            nn.AvgPool1d(2),
            resized("linear", scale_factor=2),
            nn.ReflectionPad1d(1),
            nn.AdaptiveAvgPool1d(3),
        ],
    ),
    "volumes": (
        3,
        lambda: [
            nn.Conv3d(2, 4, 3, 2),
            nn.BatchNorm3d(4),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(4, 4, 2, 2),
            nn.AvgPool3d(2),
            resized("trilinear", scale_factor=2),
            nn.AdaptiveAvgPool3d(2),
        ],
    ),
}
# The second differs from the first in every dimension. The rest are odd, even, square, smaller and much larger.
SIDES = [
    (20, 22, 18),
    (23, 27, 21),
    (24, 24, 24),
    (18, 35, 17),
    (33, 16, 20),
    (18, 22, 19),
    (14, 14, 14),
    (75, 90, 22),
    (32, 48, 16),
]


def network(name, dtype=torch.float64):
    dims, layers = NETWORKS[name]
    return nn.Sequential(*layers()).to(dtype), [(2, *sides[:dims]) for sides in SIDES]


def check_only_two_sizes_cost_anything(model, shapes, train):
    """`train` takes a step on images of that shape."""
    with mock.patch.object(inductor, "_compile", wraps=inductor._compile) as compiled, quiet():
        for shape in shapes[:2]:
            train(shape)
        before = model._engine.builder.traces, compiled.call_count
        assert before[0] <= 2 <= before[1]
        for shape in shapes[2:]:
            train(shape)
            assert (model._engine.builder.traces, compiled.call_count) == before, shape


NEEDS_FIXED_CODEGEN = pytest.mark.skipif(torch.__version__ < "2.13", reason="its C++ for circular padding is invalid")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=NEEDS_FIXED_CODEGEN) if n == "padding" else n for n in NETWORKS]
)
@on_ranks(2)
def test_further_sizes_need_no_trace_and_no_compilation(mesh, name):
    twin, shapes = network(name)
    model = parallelize(twin, mesh, backend="inductor", param_fraction=0.6)

    def train(shape):
        train_both(mesh, model, twin, torch.randn(4, *shape, dtype=torch.float64), tolerance=1e-6)

    check_only_two_sizes_cost_anything(model, shapes, train)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
@on_ranks(2)
def test_split_channels_in_float32(mesh, channels_last):
    """In float32, sums and convolutions choose their kernels by the size."""
    twin, shapes = network("blocks", torch.float32)
    model = parallelize(twin, mesh, backend="inductor", batch_axes=(), cost_model=FreeLinks.preset("cpu"))

    def train(shape):
        x = torch.randn(1, *shape).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        ours, theirs = model(x), twin(x)
        close(ours, theirs, 1e-4)
        ours.sin().mean().backward()
        theirs.sin().mean().backward()
        step_both(model, twin, 1e-3)

    check_only_two_sizes_cost_anything(model, [*shapes, (2, 120, 127)], train)
    assert any(placement.is_shard() for placements in model.plan.placements.values() for placement in placements)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transposed and grouped", "unet"])
@on_ranks(2)
def test_each_rank_has_images_of_its_own_size(mesh, name):
    twin, shapes = network(name)
    model, ddp = beside_ddp(twin, mesh, backend="inductor")

    def train(shape):
        x = torch.randn(2, shape[0], *(side + place(mesh) for side in shape[1:]), dtype=torch.float64)
        ours, theirs = model(x), ddp(x)
        close(ours, theirs, 1e-8)
        ours.sin().mean().backward()
        theirs.sin().mean().backward()
        step_both(model, ddp.module, 1e-8)

    check_only_two_sizes_cost_anything(model, shapes, train)


def warped(x, align_corners):
    grid = F.affine_grid(x.mean((2, 3))[:, :, None] * x.new_tensor([1, -2, 3]), x.shape, align_corners)
    return F.grid_sample(x, grid, align_corners=align_corners)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", ["maximum", "area", "warp", "warp by corners", "halved"])
@on_ranks(2)
def test_functions_that_torch_traces_for_one_size(mesh, name):
    function = {
        "maximum": lambda x: F.max_pool1d(x[:, :, 0], 3, 2, 1, ceil_mode=True) + nn.MaxPool1d(2)(x[:, :, 1]).sum(),
        "area": lambda x: F.interpolate(x[:, :, 0], scale_factor=0.5, mode="area"),
        "warp": lambda x: warped(x, False),
        "warp by corners": lambda x: warped(x, True),
        "halved": lambda x: F.adaptive_avg_pool1d(x[:, :, 0], x.shape[3] // 2),
    }[name]
    twin = Net(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(2, 2, 1)).double()
    model = parallelize(twin, mesh)
    for sides in SIDES[:5]:
        train_both(mesh, model, twin, torch.randn(4, 2, *sides[:2], dtype=torch.float64), tolerance=1e-8)
    assert model._engine.builder.traces == 2
