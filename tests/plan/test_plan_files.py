import dataclasses
import json
import math
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Shard

import autoshard
from autoshard import AutoshardError, CostModel, Plan
from autoshard.plan import storage
from tests.report_cases import Stack, markup_plan, stack_plan
from tests.twins import on_ranks, parallelize, random_costs, train_both

VERSION_1 = Path(__file__).parents[1] / "data" / "plan-v1.json"
RECOMPUTING_1 = VERSION_1.with_name("plan-v1-recomputing.json")
RECOMPUTING_2 = VERSION_1.with_name("plan-v2.json")


@pytest.mark.parametrize("make", [stack_plan, markup_plan])
def test_a_saved_plan_comes_back_exactly(make, tmp_path):
    plan = dataclasses.replace(make(), optimality_gap=math.inf)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    # Tuples equal named tuples, so only the text shows that the types came back.
    for field in ("decisions", "parameters", "collectives", "baselines"):
        assert repr(getattr(loaded, field)) == repr(getattr(plan, field))
    assert str(loaded) == str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert "Infinity" not in (tmp_path / "plan.json").read_text()
    with pytest.raises(AutoshardError, match="make_plan"):
        loaded.replan()


def test_a_version_1_file_opens():
    plan = Plan.load(VERSION_1)
    assert plan.mesh_shape == (2,)
    assert plan.placements["0.weight"] == (Shard(0),)
    assert "all_gather" in str(plan)
    assert plan.decisions.fingerprint and plan.decisions.shared_layouts


@pytest.mark.parametrize("path", [VERSION_1, RECOMPUTING_1])
def test_a_version_1_file_is_saved_again_as_version_2(path, tmp_path):
    stored, plan = json.loads(path.read_text())["plan"], Plan.load(path)
    assert list(plan.parameters) == stored["parameters"]["keys"]
    assert [span.start for span in plan.spans] == stored["spans"]["start"]
    assert [item.start for item in plan.collectives] == stored["collectives"]["start"]
    plan.to_html(tmp_path / "plan.html")
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 2
    assert Plan.load(tmp_path / "plan.json") == plan


def test_a_version_2_file_opens():
    """Its named tuples are arrays, so this fails if their fields are reordered."""
    plan = Plan.load(RECOMPUTING_2)
    item = plan.parameters["layers.0.up.weight"]
    assert (item.shape, item.dtype, item.trainable, item.local_bytes) == ((64, 16), "float32", True, 2048)
    assert plan.placements["layers.0.up.weight"] == (Shard(0),)
    assert plan.baselines["DDP"].misfits[-1] == "constraints"
    assert (plan.blocks[0].module, plan.blocks[0].repeats) == ("layers.1", 3)
    causes = [cause for item in plan.collectives for cause in item.causes if cause.gradient]
    assert {cause.parameter for cause in causes} == plan.parameters.keys()
    assert plan.decisions.fingerprint and plan.decisions.recomputed


def residual():
    """The model of the plans that recompute, which were made for 256 rows on each of 2 ranks."""
    return Stack(16, 4)


@pytest.mark.parametrize("path", [RECOMPUTING_1, RECOMPUTING_2])
@on_ranks(2)
def test_a_stored_plan_that_recomputes_applies_within_its_budget(mesh, path):
    torch.manual_seed(0)
    plan, twin, x = Plan.load(path), residual(), torch.randn(512, 16)
    model = parallelize(twin, mesh, plan=plan)
    train_both(mesh, model, twin, x)
    assert model.plan.placements == plan.placements
    assert model.plan.peak_memory <= plan.memory_budget
    assert any(span.recomputed for span in plan.spans) and any(span.recomputed for span in model.plan.spans)


def applied_as_it_is(mesh, path):
    torch.manual_seed(0)
    twin = residual()
    model = parallelize(twin, mesh, plan=Plan.load(path))
    train_both(mesh, model, twin, torch.randn(512, 16))
    return model.plan.decisions


def test_a_saved_plan_that_recomputes_is_not_solved_again(ranks, tmp_path):
    """With these costs, solving on the ranks would give other decisions."""
    free = autoshard.make_plan(residual(), (2,), torch.randn(256, 16), cost_model=random_costs(1))
    plan = free.replan(memory_budget=int(0.6 * free.peak_memory))
    assert plan.decisions.recomputed
    plan.save(tmp_path / "plan.json")
    assert ranks.run(applied_as_it_is, (2,), tmp_path / "plan.json") == [plan.decisions] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(pipeline_stages=2), "pipeline_stages: Unexpected"),
        (lambda body: body.update(peak_memory="much"), "peak_memory: .*integer"),
        (lambda body: body["decisions"].pop("storage"), r"decisions\.storage: .*required"),
        (lambda body: body.pop("spans"), "spans: .*required"),
        (lambda body: body.pop("times"), "'times' is missing"),
    ],
)
def test_a_field_that_cannot_be_read_is_named(change, message, tmp_path):
    Plan.load(VERSION_1).save(path := tmp_path / "plan.json")
    document = json.loads(path.read_text())
    change(document["plan"])
    path.write_text(json.dumps(document | {"checksum": storage._checksum(document["plan"])}))
    with pytest.raises(AutoshardError, match=f"other fields.*{message}"):
        Plan.load(path)


def test_a_version_1_cost_model_opens():
    costs = CostModel.load(VERSION_1.with_name("cost-model-v1.toml"))
    assert (costs.name, costs.device_memory, costs.peak_flops(torch.bfloat16)) == ("fixture", 80 * 2**30, 989e12)
    assert (costs.inter_node["latency"]["all_gather"], costs.axes["tp"]["bandwidth"]["all_reduce"]) == (3e-5, 2e11)
    assert costs.grouped_kernel  # which the file is too old to say


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reformatting_does_no_harm(encoding, tmp_path):
    large = dataclasses.replace(stack_plan(), flops=2**70)
    large.save(tmp_path / "large.json")
    for path, plan in ((VERSION_1, Plan.load(VERSION_1)), (tmp_path / "large.json", large)):
        text = json.dumps(json.loads(path.read_text(), parse_int=float), indent=2, sort_keys=True)
        (tmp_path / "plan.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        loaded = Plan.load(tmp_path / "plan.json")
        assert loaded == plan and str(loaded) == str(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: pickle.dumps([1]), "not JSON"),
        (lambda data: b"[" * 100_000, "not JSON"),
        (lambda data: b'{"model_type": "gpt2"}', "is not a plan"),
        (lambda data: b"[]", "is not a plan"),
        (lambda data: data.replace(b'"version":1', b'"version":3'), "version 3.*Upgrade"),
        (lambda data: data.replace(b'"mesh_shape":[2]', b'"mesh_shape":[4]'), "edited"),
    ],
)
def test_a_bad_file_is_refused(change, message, tmp_path):
    (tmp_path / "plan.json").write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(AutoshardError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_a_bad_path_is_refused(tmp_path):
    plan = Plan.load(VERSION_1)
    for path in (tmp_path / "absent" / "plan.json", tmp_path, None, "~no-such-user/plan.json", "a\0b"):
        for action in (Plan.load, plan.save, plan.to_html):
            with pytest.raises(AutoshardError, match="path"):
                action(path)


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path):
    (path := tmp_path / "plan.json").touch(0o600)
    Plan.load(VERSION_1).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failed_save_leaves_the_older_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("older")
    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(AutoshardError, match="No space"):
        Plan.load(VERSION_1).save(tmp_path / "plan.json")
    assert os.listdir(tmp_path) == ["plan.json"]
    assert (tmp_path / "plan.json").read_text() == "older"
