"""torchao's float8 training has one process's scales under any sharding."""

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import autoshard
from tests.twins import FreeLinks, forcing, mlp, on_ranks, parallelize, picked, rows

PRODUCT = torch.ops.aten._scaled_mm.default
NEEDS_ROWWISE_SCALES = pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU kernel has one scale a tensor")


def converted(recipe, width=64):
    model = nn.Sequential(mlp(width, 2 * width), mlp(width, 2 * width))
    return convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("factor", [0, 1, 2])
@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=NEEDS_ROWWISE_SCALES)])
@on_ranks(2)
def test_the_scales_are_exact(mesh, recipe, factor):
    twin, x = converted(recipe), torch.randn(64, 64)
    x[0] *= 1000  # so a scale from one rank's rows alone would round the other's rows in another way
    with forcing(PRODUCT, (factor,)):
        parallel = parallelize(twin, mesh, rows(mesh, x), cost_model=FreeLinks(), param_fraction=0.6)
    assert (factor,) in picked(parallel, PRODUCT)
    ours, theirs = parallel(rows(mesh, x)), twin(x)
    (ours.sum() * mesh.size()).backward()
    theirs.sum().backward()
    pairs = [(p.grad.full_tensor(), q.grad) for p, q in zip(parallel.parameters(), twin.parameters(), strict=True)]
    for mine, wanted in ((ours, rows(mesh, theirs)), *pairs):
        # torchao has rowwise products rounded to bfloat16, and partial sums round in another way.
        assert (mine - wanted).norm() < (5e-2 if (recipe, factor) == ("rowwise", 1) else 2e-3) * wanted.norm()


def test_it_is_priced_with_float8_products():
    with torch.device("meta"):
        models = (
            converted("tensorwise", 8192).bfloat16(),
            nn.Sequential(*[mlp(8192, 16384) for _ in range(2)]).bfloat16(),
        )
        x = torch.randn(16384, 8192, dtype=torch.bfloat16)
    narrow, wide = (autoshard.make_plan(model, (2,), x) for model in models)
    assert "products float8" in narrow.precision and 0.5 < narrow.step_time / wide.step_time < 0.9
