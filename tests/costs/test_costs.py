import copy
import dataclasses
import math
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autoshard.costs import Collective, CostCache, CostModel, Op, for_device
from autoshard.errors import AutoshardError, AutoshardWarning

PRESETS = ["cpu", "a100", "h100", "h200", "b200"]


def matmul(rows, width=8192, dtype=torch.bfloat16):
    nbytes = (2 * rows * width + width**2) * dtype.itemsize
    return Op(torch.ops.aten.mm.default, 2 * rows * width**2, nbytes, dtype, "matmul")


def gather(mesh_shape, *dims):
    size = math.prod(mesh_shape[dim] for dim in dims)
    return Collective("all_gather", 2**30, size, tuple("abc"[dim] for dim in dims), mesh_shape, dims)


def test_reprs_hold_no_addresses():
    assert repr(matmul(1, 2)) == "Op(target=aten.mm.default, flops=8, bytes=16, dtype=torch.bfloat16, kind='matmul')"
    assert repr(Op(gather, 0, 0)).startswith("Op(target=gather,")


def test_a_matmul_with_few_rows_is_bound_by_its_weight():
    model = CostModel.preset("h100")
    assert model.op_time(matmul(16)) == pytest.approx(model.op_time(matmul(1)), rel=0.05)
    assert model.op_time(matmul(16384)) == pytest.approx(2 * model.op_time(matmul(8192)), rel=0.05)
    assert model.op_time(matmul(8192, dtype=torch.float32)) > 10 * model.op_time(matmul(8192))
    assert model.op_time(Op(torch.ops.aten.view.default, 0, 0)) == 0


@pytest.mark.parametrize(
    ("mesh_shape", "dims", "spread"),
    [
        ((8,), (0,), (1, 8)),
        ((64,), (0,), (8, 8)),
        ((8, 8), (1,), (1, 8)),
        ((8, 8), (0,), (8, 1)),
        ((32, 2), (0,), (8, 4)),
        ((4, 2, 8), (0, 2), (4, 8)),
        ((12,), (0,), (2, 4)),
    ],
)
def test_spread_follows_row_major_ranks(mesh_shape, dims, spread):
    assert gather(mesh_shape, *dims).spread(node_size=8) == spread


def test_a_group_across_nodes_gets_one_card_for_each_of_its_ranks_on_a_node():
    model = CostModel.preset("h100")
    assert model.collective_time(gather((8, 8), 0)) == pytest.approx(2**30 * 7 / 8 / 47e9, rel=0.01)
    assert model.collective_time(gather((8, 2), 0)) == pytest.approx(2**30 * 7 / 8 / (4 * 47e9), rel=0.02)
    assert model.collective_time(gather((1, 8), 0)) == 0


def test_an_override_changes_only_its_axis():
    plain, slow = CostModel.preset("h100"), CostModel.preset("h100", axes={"b": {"bandwidth": 1e9}})
    assert slow.collective_time(gather((2, 4), 1)) == pytest.approx(2**30 * 3 / 4 / 1e9, rel=0.01)
    assert slow.collective_time(gather((2, 4), 0, 1)) == pytest.approx(2**30 * 7 / 8 / 1e9, rel=0.01)
    assert slow.collective_time(gather((2, 4), 0)) == plain.collective_time(gather((2, 4), 0))


def test_collectives_match_the_published_figures():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "collectives.py"))
    assert benchmark["main"]() == 0


def test_subclasses_keep_their_own_attributes_and_fields():
    class Counting(CostModel):
        node_size = 2

        def __init__(self):
            self.names = []
            self.overlap = 0.25

    @dataclasses.dataclass
    class Scaled(CostModel):
        factor: float = 2.0

    model = Counting.preset("h100")
    assert (type(model), model.names, model.node_size, model.overlap) == (Counting, [], 2, 0.25)
    assert (model.device_type, Counting().device_type, Scaled(3.0).device_type) == ("cuda", "cpu", "cpu")
    assert Scaled.preset("a100", factor=4.0).factor == 4.0
    with pytest.raises(AutoshardError, match="Did you mean 'node_size'"):
        model.node_sise = 4


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("overlap", 1.5, "'overlap' must be a number from 0 to 1"),
        ("memory_bandwidth", -1, "'memory_bandwidth' must be"),
        ("memory_bandwidth", math.nan, "'memory_bandwidth' must be"),
        ("node_size", 2.5, "'node_size' must be a whole number"),
        ("node_size", True, "'node_size' must be"),
        ("device_memory", "80 GiBs", "60GiB"),
        ("overlapp", 0.5, "Did you mean 'overlap'"),
        ("flops", {"float32": 1.0, "bfloat": 1.0}, "Did you mean 'flops.bfloat16'"),
        ("inter_node", 5e9, "'inter_node' must be a table"),
        ("axes", {"tp": {"latency": {"all_reduce": -1}}}, "'axes.tp.latency.all_reduce' must be"),
    ],
)
def test_a_bad_figure_is_refused_by_name_and_changes_nothing(field, value, message):
    model = CostModel.preset("h100")
    with pytest.raises(AutoshardError, match=message):
        setattr(model, field, value)
    with pytest.raises(AutoshardError, match=message):
        CostModel.preset("h100", **{field: value})
    assert repr(model) == repr(CostModel.preset("h100"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_separate_and_still_checked(clone):
    model = CostModel.preset("h100")
    other = clone(model)
    other.flops[torch.bfloat16] = 1.0
    assert (other.peak_flops(torch.bfloat16), model.peak_flops(torch.bfloat16)) == (1.0, 989e12)
    with pytest.raises(AutoshardError, match=r"'intra_node\.bandwidth\.all_gather'"):
        other.intra_node["bandwidth"]["all_gather"] = 0


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_model_loads_unchanged(name, tmp_path):
    model = CostModel.preset(name, axes={"tensor parallel": {"latency": {"all_reduce": 1e-3}}})
    model.save(tmp_path / "costs.toml")
    assert repr(CostModel.load(tmp_path / "costs.toml")) == repr(model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_changes_a_few_fields_of_its_base(tmp_path, encoding, newline):
    path = tmp_path / "costs.toml"
    path.write_text('version = 1\nbase = "H100"\n[inter_node]\nbandwidth = 12e9\n', encoding, newline=newline)
    assert repr(CostModel.load(path)) == repr(CostModel.preset("h100", inter_node={"bandwidth": 12e9}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "h100"', "no version"),
        ('version = 2\nbase = "h100"\nnewer_field = 1', "has version 2"),
        ('version = 1\nbase = "h10"', "Did you mean 'h100'"),
        ('version = 1\nbse = "h100"', "Did you mean 'base'"),
        ('version = 1\nbase = "h100"\noverlap = nan', "'overlap' must be"),
        ('version = 1\nbase = "h100"\n[inter_node]\nbandwith = 1e9', "Did you mean 'inter_node.bandwidth'"),
        ('version = 1\nbase = "h100"\n[inter_node]\nnode_size = 4', "above the first"),
        ("version = 1\nnode_size = 4", "lacks name, device_type"),
        ("version = 1\noverlap = 0,5", "not valid TOML.*line 2"),
    ],
)
def test_a_bad_file_is_refused_with_its_path(tmp_path, text, message):
    (tmp_path / "costs.toml").write_text(text)
    with pytest.raises(AutoshardError, match=f"costs.toml.*{message}"):
        CostModel.load(tmp_path / "costs.toml")


def test_prices_ask_once():
    asked = []

    class Recording(CostModel):
        def collective_time(self, collective):
            asked.append(collective)
            return 0

    prices = CostCache(Recording())
    assert [prices.collective(gather((2,), 0)) for _ in range(3)] == [0.0] * 3
    assert len(asked) == 1


@pytest.mark.parametrize("answer", [lambda: -1, lambda: math.nan, lambda: math.inf, lambda: None, lambda: 1 / 0])
def test_prices_refuse_a_bad_answer(answer):
    class Broken(CostModel):
        def op_time(self, op):
            return answer()

    with pytest.raises(AutoshardError, match=r"Broken\.op_time .*aten\.mm"):
        CostCache(Broken()).op(matmul(1))


def pretend_gpu(monkeypatch, name, major, minor, multiprocessors):
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=multiprocessors, total_memory=2**34
    )
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)


@pytest.mark.filterwarnings("error")
def test_a_known_gpu_gets_its_preset_and_its_real_memory(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA H100 80GB HBM3", 9, 0, 132)
    here = {"memory": CostModel().host["memory"]}
    assert repr(for_device("cuda")) == repr(CostModel.preset("h100", device_memory=2**34, node_size=4, host=here))


def test_an_unknown_gpu_gets_one_warning_and_a_slower_model(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA A10", 8, 6, 72)
    with pytest.warns(AutoshardWarning, match="NVIDIA A10,.*calibrate") as caught:
        model = for_device("cuda")
    assert len(caught) == 1
    assert model.op_time(matmul(8192)) == pytest.approx(3 * CostModel.preset("a100").op_time(matmul(8192)), rel=0.05)
