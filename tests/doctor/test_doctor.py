"""`autoshard doctor` passes what is right, and reports planted faults, crashes and hangs."""

import functools
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from autoshard.cli import main
from autoshard.comm.p2p import PipelineP2P
from autoshard.doctor import attention, command, speed, strategies, training
from autoshard.doctor.check import CheckResult, HealthCheck, Status, compare
from tests.ranks import launch
from tests.twins import on_ranks

CPU = torch.device("cpu")
SUMS = ("all_reduce", "reduce_scatter", "all_to_all")


def spoil(tensor):
    return 1.02 * tensor if tensor.is_floating_point() else tensor


def spoils_reductions(graph, inputs):
    """A backend under which the second rank gives 2% too much to every sum between ranks."""
    for node in list(graph.graph.nodes):
        if dist.get_rank() == 1 and any(kind in str(node.target) for kind in SUMS):
            with graph.graph.inserting_before(node):
                node.update_arg(0, graph.graph.call_function(spoil, node.args[:1]))
    graph.recompile()
    return graph


def inflates_gradients(graph, inputs):
    """A backend that leaves forward alone."""
    if not any("attention_backward" in str(node.target) for node in graph.graph.nodes):
        return graph
    return lambda *tensors: [1.1 * result for result in graph(*tensors)]


@on_ranks(4)
def test_tensor_parallel_training_passes_until_a_reduction_is_broken(mesh):
    assert training.check_tensor_parallel(CPU, "eager").status is Status.OK
    assert training.check_tensor_parallel(CPU, spoils_reductions).status is Status.WRONG


@pytest.mark.slow
@on_ranks(4)
def test_a_pipeline_passes_until_a_link_is_broken(mesh):
    send = PipelineP2P.send

    def spoils_gradients(self, tensors, backward):
        send(self, list(map(spoil, tensors)) if backward else tensors, backward)

    assert training.check_pipeline(CPU, "eager").status is Status.OK
    with mock.patch.object(PipelineP2P, "send", spoils_gradients):
        assert training.check_pipeline(CPU, "eager").status is Status.WRONG


@on_ranks(1)
def test_attention_passes_until_backward_is_broken(mesh):
    parallelize = autoshard.auto_parallelize

    def broken(*args, backend):
        return parallelize(*args, backend=inflates_gradients)

    with (
        mock.patch.object(attention, "CASES", [case for case in attention.CASES if case.kv_heads == 2]),
        mock.patch.object(dist, "new_group", return_value=mesh.get_group()),  # the pool's other ranks are not here
    ):
        assert attention.check_attention(CPU, None).status is Status.OK
        assert attention.check_attention(CPU, "CUDNN_ATTENTION").status is Status.SKIPPED
        with mock.patch.object(autoshard, "auto_parallelize", broken):
            finding = attention.check_attention(CPU, None)
    assert finding.status is Status.WRONG and "the gradient of q" in finding.text


@pytest.mark.parametrize(
    ("result", "reference"),
    [
        (torch.zeros(3), torch.zeros(3)),
        (torch.ones(3), torch.zeros(3)),
        (torch.full((3,), torch.nan), torch.ones(3)),
        (torch.ones(3), torch.full((3,), torch.nan)),
        (torch.ones(1), torch.ones(3)),
        (None, torch.ones(3)),
    ],
)
def test_nothing_matches_by_default(result, reference):
    assert compare({"it": (result, reference)}, 0.1).status is Status.WRONG


def test_slow_has_its_own_exit_status_and_wrong_outranks_it():
    fast, slow = speed.compare_speed(1.0, 1.0), speed.compare_speed(2.0, 1.0)
    assert command.verdict({"speed": fast})[0] == 0
    assert command.verdict({"speed": slow})[0] == 3
    assert command.verdict({"speed": slow, "other": CheckResult(Status.WRONG, "")})[0] == 1


def fine(device):
    dist.barrier()
    return CheckResult(Status.OK, "")


def second_rank_dies(device):
    if dist.get_rank() == 1:
        os._exit(7)
    return fine(device)


def hangs(device):
    threading.Event().wait()


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command with only these checks, and returns its exit status and its lines by the checks' names."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*options, **checks):
        monkeypatch.setattr(command, "PARTS", {"training": [HealthCheck(*item) for item in checks.items()]})
        with mock.patch.dict(os.environ):
            status = main(["doctor", "--cpu", *options])
        return status, {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if line}

    return run


@pytest.mark.slow
def test_the_command_reports_a_planted_fault_and_a_crash_and_goes_on(doctor):
    right, planted = (functools.partial(training.check_sharded, backend=b) for b in ("eager", inflates_gradients))
    status, lines = doctor(right=right, planted=planted, crash=second_rank_dies, after=fine)
    outcomes = [lines[name].split()[0] for name in ("ranks", "right", "planted", "crash", "after")]
    assert (status, outcomes) == (1, ["ok", "ok", "WRONG", "FAILED", "ok"])
    assert "2 gloo ranks" in lines["ranks"] and "on rank 1: the process exited with status 7" in lines["crash"]


@pytest.mark.slow
def test_the_command_ends_a_check_that_hangs(doctor):
    status, lines = doctor("--ranks", "1", "--timeout", "1", stuck=hangs)
    assert status == 1 and "did not finish" in lines["stuck"]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("ranks", [2, 8, 16])
@pytest.mark.parametrize("check", [training.check_sharded, training.check_tensor_parallel, training.check_pipeline])
def test_a_gpus_cost_model_gives_the_plans_that_are_asked_for(check, ranks):
    def plan_only(setup, device, backend):
        options = setup.options | {"cost_model": training.split_all(device)}
        for precision in (None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)):
            model, tokens = training.build(setup.sizes), setup.sizes.tokens(0)
            plan = autoshard.make_plan(model, setup.mesh, tokens, batch_axes="dp", mixed_precision=precision, **options)
            assert setup.holds(plan)
        return "checked"

    with (
        mock.patch.object(training, "_check", plan_only),
        mock.patch.object(
            training,
            "init_device_mesh",
            lambda kind, shape, mesh_dim_names: dict(zip(mesh_dim_names, shape, strict=True)),
        ),
        mock.patch.object(training.dist, "get_world_size", lambda: ranks),
    ):
        assert check(torch.device("cuda"), "eager") == "checked"


def strategies_pass(mesh):
    for check in (strategies.check_experts, strategies.check_long):
        finding = check(torch.device("cpu"))
        assert finding.status == Status.OK and "parallel" in finding.text, finding.text


@pytest.mark.slow
def test_experts_and_long_sequences_pass():
    launch(strategies_pass, (2,))
