import dataclasses

import pytest
import torch

from autoshard import calibrate, make_plan
from autoshard.costs import Collective, CostModel, calibration
from autoshard.costs.fit import fit_axis, fit_ops
from autoshard.costs.probes import MicrobenchmarkSuite
from autoshard.costs.work import COLLECTIVE_KINDS
from autoshard.errors import AutoshardError
from tests.twins import on_ranks


@pytest.mark.parametrize("preset", ["cpu", "h100"])
def test_fitting_recovers_the_op_times_of_a_known_machine(preset):
    truth = CostModel.preset(preset, op_overhead=2e-5, memory_efficiency={"matmul": 0.2, "optimizer": 0.1})
    truth.compute_efficiency["matmul"] = 0.5
    truth.compute_efficiency["attention"] = truth.compute_efficiency["convolution"] = 0.1
    ops = [probe.op for probe in MicrobenchmarkSuite(torch.device("cpu")).suite(torch.float32)]
    ops = [dataclasses.replace(op, flops=64 * op.flops, bytes=64 * op.bytes) for op in ops]
    model = CostModel.preset(preset)
    fit_ops(model, {op: truth.op_time(op) for op in ops})
    assert [model.op_time(op) for op in ops] == pytest.approx([truth.op_time(op) for op in ops], rel=0.1)


@pytest.mark.parametrize(("mesh_shape", "override"), [((4,), False), ((8, 4), True)])
def test_fitting_recovers_the_collective_times_of_a_known_machine(mesh_shape, override):
    truth = CostModel.preset("h100", intra_node={"latency": 1e-4, "bandwidth": 9e10}, inter_node={"bandwidth": 1e9})
    truth.intra_node = {"protocol_delay": 0, "scaling": 0}
    collectives = [
        Collective(kind, nbytes, mesh_shape[0], ("dp",), mesh_shape, (0,))
        for kind in COLLECTIVE_KINDS
        for nbytes in (2**10, 2**20, 2**28)
    ]
    timings = {collective: truth.collective_time(collective) for collective in collectives}
    model = CostModel.preset("h100")
    fit_axis(model, timings, override)
    assert {collective: model.collective_time(collective) for collective in collectives} == pytest.approx(timings)


def calibrated(mesh, path):
    state = torch.get_rng_state()
    with torch.no_grad():
        model = calibrate(mesh, path)
    assert torch.equal(torch.get_rng_state(), state)
    assert repr(CostModel.load(path)) == repr(model)
    return model


@pytest.mark.slow
def test_every_rank_gets_the_model_in_the_file(ranks, tmp_path):
    models = ranks.run(calibrated, (2, 2), tmp_path / "costs.toml", timeout=300)
    assert len({repr(model) for model in models}) == 1
    assert set(models[0].axes) == {"dp", "tp"}
    assert models[0].flops != CostModel().flops


def test_calibrate_needs_a_mesh():
    with pytest.raises(AutoshardError, match="must be a torch DeviceMesh"):
        calibrate((2,))


class Readings:
    """A clock with given readings, which still runs each piece of work once."""

    device = torch.device("cpu")

    def __init__(self, groups, *readings):
        self.groups, self._readings = groups, iter(readings)

    def seconds(self, runs, most_repeats):
        for run in runs:
            run()
        return next(self._readings)


@pytest.mark.parametrize(
    ("shape", "both", "compiled", "share"), [((2,), 25, 6, 0.5), ((2,), 31, 9.5, 0), ((2,), 19, 1, 1)]
)
@on_ranks()
def test_overlap_and_fusion_are_shares_of_what_could_be_saved(mesh, both, compiled, share):
    model, clock = CostModel.preset("h100"), Readings(mesh.get_all_groups(), (2, 1), (10, 20, both), (10, compiled, 2))
    calibration._measure_overlap(model, clock)
    calibration._measure_fusion(model, clock, lambda function, inputs: lambda: function(*inputs))
    assert model.overlap == model.fusion == share


def test_fusion_lowers_the_price_of_a_compiled_step_alone():
    net, rows = torch.nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True), torch.randn(8, 256, 64)

    def price(fusion, backend):
        return make_plan(net, (1,), (rows,), cost_model=CostModel(fusion=fusion), backend=backend).step_time

    assert price(1, "inductor") < price(0.5, "inductor") < price(0, "inductor") == price(1, "eager")
