"""Rows, lengths and image sides that change from call to call, against one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autoshard
from autoshard._torch import inductor
from autoshard.compile.backends import compile_module
from autoshard.compile.emit import CollectiveStyle, to_module
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Value
from autoshard.graph.sizes import hinted_sizes, size_hints, size_of, symbol
from autoshard.lower.local import Graph
from autoshard.planner import search
from autoshard.solve import space
from autoshard_solver.errors import SolverTimeout
from tests.twins import (
    FreeLinks,
    Net,
    Watch,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    random_costs,
    refused,
    rows,
    step_both,
    train_both,
    weight,
)

WIDTH = 12


def made(model):
    """How many traces, plans and lowered steps the model has needed."""
    engine = model._engine
    return engine.builder.traces, engine.step_builder.plans, engine.step_builder.steps


def is_symbolic(model):
    return bool(model._engine.latest.pattern.symbols)


class Block(nn.Module):
    """Attention over a window of earlier positions, or over all positions, and an MLP."""

    def __init__(self, heads, window):
        super().__init__()
        self.heads, self.window = heads, window
        self.norm, self.qkv, self.mlp = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), mlp(WIDTH, 2 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None
        if self.window:
            positions = torch.arange(x.shape[1])
            distance = positions[:, None] - positions
            mask = (distance >= 0) & (distance < self.window)
        x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def language_model(heads=2, window=0):
    def forward(m, tokens):
        hidden = m.blocks(m.embedding(tokens))
        logits = m.head(hidden)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()) + hidden.mean(1).sin().mean()

    blocks = nn.Sequential(Block(heads, window), Block(heads, window))
    return Net(forward, embedding=nn.Embedding(24, WIDTH), blocks=blocks, head=nn.Linear(WIDTH, 24)).double()


def tokens(count, length):
    return torch.randint(24, (count, length))


def train_on_the_same_rows(model, twin, *inputs):
    ours, theirs = model(*inputs), twin(*inputs)
    close(ours, theirs, 1e-9)
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin, 1e-9)


@on_ranks(2)
def test_lengths_and_then_rows_become_symbolic_and_ranges_grow_geometrically(mesh):
    twin = language_model()
    model = parallelize(twin, mesh, constraints={"*": (Shard(0),)})
    with quiet():
        for count, length, expected in [
            (2, 5, (1, 1)),
            (2, 7, (2, 2)),  # planned for 8
            (2, 3, (2, 2)),
            (2, 32, (2, 2)),
            (2, 33, (2, 3)),  # planned for 49 to 64
            (2, 150, (2, 3)),
            (3, 9, (3, 4)),
            (5, 6, (3, 4)),
            (1, 6, (4, 5)),
            (1, 11, (4, 5)),
        ]:
            train_both(mesh, model, twin, tokens(2 * count, length), tolerance=1e-9)
            assert made(model)[:2] == expected, (count, length)
    model(tokens(2, 5))
    assert not is_symbolic(model)


@on_ranks(2)
def test_image_sides_share_a_symbol_until_they_differ(mesh):
    layers = nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1)
    twin = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    model = parallelize(twin, mesh, cost_model=random_costs(1))
    for height, width, traces in [(12, 12, 1), (15, 15, 2), (22, 22, 2), (13, 18, 3), (20, 11, 3)]:
        train_both(mesh, model, twin, torch.randn(4, 3, height, width, dtype=torch.float64), tolerance=1e-9)
        assert made(model)[0] == traces


@on_ranks(2)
def test_rows_stay_split_where_patches_are_merged(mesh):
    twin = Net(lambda m, x: m.net(x.reshape(x.shape[0], x.shape[1] // 2, 8)), net=mlp())
    model = parallelize(twin, mesh, constraints={"*": (Replicate(),)}, cost_model=FreeLinks.preset("cpu"))
    for length in (400, 600, 500):
        x = torch.randn(6, length, 4)
        train_both(mesh, model, twin, x)
    with Watch() as watch:
        model(rows(mesh, x))
    assert made(model)[0] == 2 and not watch.collectives


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("shape", "heads"), [((2,), 2), ((3,), 1), ((2, 2), 1)], ids=str)
@on_ranks()
def test_tensor_and_sequence_parallelism_on_lengths_that_do_not_divide(mesh, heads):
    """With one row and one head, attention can be split only by position."""
    twin, ranks = language_model(heads), mesh.shape[-1]
    model = parallelize(twin, mesh, batch_axes=(), cost_model=FreeLinks.preset("cpu"))
    for length in (12, 13, 7, 18, 5, 3):
        train_on_the_same_rows(model, twin, tokens(1, length))
    with Watch() as watch:
        model(tokens(1, 31))
    assert (1, -(-31 // ranks), WIDTH) in watch.shapes or (-(-31 // ranks), WIDTH) in watch.shapes
    assert "all_gather" in watch.kinds and made(model)[1] == 2


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("shape", "seed"), [((2,), 1), ((3,), 3), ((2, 2), 5)], ids=str)
@on_ranks()
def test_random_plans_split_changing_rows_and_lengths(mesh, seed):
    twin = language_model()
    model = parallelize(twin, mesh, batch_axes=(), cost_model=random_costs(seed))
    for count, length in [(2, 6), (3, 7), (5, 5), (2, 11)]:
        train_on_the_same_rows(model, twin, tokens(count, length))
    assert made(model) == (2, 2, 2) and "CeilDiv" in repr(model._engine.latest.step.plan.solver.decisions.picks)


@pytest.mark.slow
@on_ranks(2)
def test_inductor_compiles_uneven_splits_and_dropout_once(mesh):
    def forward(m, x):
        kept = F.dropout(torch.ones_like(x), 0.5)
        return (x * kept * m.w).tanh().sum(1), kept

    twin = Net(forward, w=weight(3))
    model = parallelize(twin, mesh, backend="inductor", batch_axes=(), cost_model=FreeLinks.preset("cpu"))
    with mock.patch.object(inductor, "compile_symbolic", wraps=inductor.compile_symbolic) as compiled, quiet():
        for length in (6, 9, 14, 5, 33):
            x = torch.randn(1, length, 3)
            total, kept = model(x)
            total.sum().backward()
            close(total, (x * kept * twin.w).tanh().sum(1))
            (x * kept * twin.w).tanh().sum().backward()
            step_both(model, twin)
    assert 0.3 < kept.mean() / 2 < 0.7
    assert compiled.call_count == 2 and "CeilDiv" in repr(model._engine.latest.step.plan.solver.decisions.picks)


def test_compiled_code_checks_its_guards_and_its_inputs_strides():
    length = size_of(symbol(0))
    builder, x = GraphBuilder(torch.device("cpu")), Value((length - 1, 4), torch.float32, torch.device("cpu"))
    (doubled,) = builder.add(torch.ops.aten.mul.Tensor, (x, length), {}, [x.like()])
    module = to_module(Graph([x], builder.nodes, [doubled]), {}, (1,), CollectiveStyle(str, False, False))
    with mock.patch.object(inductor, "compile_symbolic", wraps=inductor.compile_symbolic) as compiled:
        with size_hints([2]):
            function = compile_module(module, [torch.ones(1, 4)], "inductor", 1)
        for given in (torch.randn(1, 4), torch.randn(4).expand(3, 4), torch.randn(4, 4).T, torch.randn(6, 8)[:, ::2]):
            with size_hints([len(given) + 1]):
                close(function([given])[0], given * (len(given) + 1))
    assert compiled.call_count <= 3


@on_ranks(2)
def test_interpolation_computes_its_scales_from_changing_sizes(mesh):
    def forward(s, x):
        larger = F.interpolate(s.net(x).mT, scale_factor=1.5, mode="linear")
        return F.interpolate(larger, size=x.shape[1] + 2, mode="linear")

    twin = Net(forward, net=mlp())
    model = parallelize(twin, mesh, param_fraction=0.6)
    for length in (6, 9, 7, 12):
        train_both(mesh, model, twin, torch.randn(4, length, 8))
    assert made(model)[0] == 2


@on_ranks(2)
def test_a_backend_and_a_pass_may_rely_on_the_shapes_that_they_are_shown(mesh):
    def backend(graph, inputs):
        shapes = [tensor.shape for tensor in inputs]

        def run(*given):
            assert [tensor.shape for tensor in given] == shapes
            return graph(*given)

        return run

    def freeze_shapes(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.reshape.default):
            node.update_arg(1, list(map(int, node.meta["val"].shape)))

    twin = mlp()
    for options in ({"backend": backend}, {"passes": [freeze_shapes]}):
        model = parallelize(twin, mesh, **options)
        with quiet():
            for length in (3, 5, 6):
                train_both(mesh, model, twin, torch.randn(4, length, 8))
        assert made(model)[0] == 2


@pytest.mark.slow
@on_ranks(2)
def test_a_window_that_is_longer_than_the_first_lengths_still_masks_later_ones(mesh):
    twin = language_model(window=8)
    model = parallelize(twin, mesh)
    for length in (4, 6, 8, 9, 20, 5):
        train_both(mesh, model, twin, tokens(4, length), tolerance=1e-9)
    assert made(model)[0] <= 3


@on_ranks(2)
def test_each_side_of_a_branch_on_a_size_gets_one_trace(mesh):
    twin = Net(lambda m, x: m.net(x) * (x.shape[1] ** -0.5 if x.shape[1] > 6 else x.shape[1]), net=mlp())
    model = parallelize(twin, mesh)
    for length in (3, 4, 9, 6, 7, 2, 12):
        train_both(mesh, model, twin, torch.randn(4, length, 8))
    assert made(model)[0] == 3


@pytest.mark.parametrize("kind", ["loop", "returned"])
@on_ranks(2)
def test_a_model_that_needs_numbers_gets_a_program_for_each_size(mesh, kind):
    def forward(m, x):
        if kind == "loop":
            return sum(m.net(x[:, position]) for position in range(x.shape[1])), 0
        return m.net(x), x.shape[1]

    twin = Net(forward, net=nn.Linear(8, 8))
    model = parallelize(twin, mesh)
    for length in (2, 3, 4, 5):
        x = torch.randn(4, length, 8)
        (ours, number), (theirs, expected) = model(rows(mesh, x)), twin(x)
        close(ours, rows(mesh, theirs))
        assert number == expected and type(number) is int
    assert made(model)[0] == 4 and not is_symbolic(model)


@on_ranks(2)
def test_an_internal_error_or_a_timeout_is_raised_and_does_not_cost_the_symbols(mesh):
    twin = mlp()
    model = parallelize(twin, mesh)
    train_both(mesh, model, twin, torch.randn(4, 3, 8))
    for length in (5, 100):  # the first needs a symbolic trace, and the second another plan for it
        x = torch.randn(4, length, 8)
        for error, message in [
            (KeyError("injected"), "KeyError: 'injected'"),
            (TypeError("torch.Size is injected"), "TypeError: torch.Size is injected"),
            (SolverTimeout(), "Raise time_limit"),
        ]:
            with failing_on_symbols(error), refused(message):
                model(rows(mesh, x))
        train_both(mesh, model, twin, x)
        assert made(model)[0] == 2 and is_symbolic(model)


@on_ranks(2)
def test_a_size_that_the_planner_needs_as_a_number_gets_a_program_of_its_own(mesh):
    twin = mlp()
    model = parallelize(twin, mesh)
    with pytest.raises(TypeError) as frozen:
        range(size_of(symbol(0)))
    for length, error in [(3, None), (5, frozen.value), (6, NotImplementedError("a dimension is padded"))]:
        with failing_on_symbols(error):
            train_both(mesh, model, twin, torch.randn(4, length, 8))
        assert not is_symbolic(model)


def failing_on_symbols(error):
    """Makes the solver raise the error for a trace with symbolic sizes, and only for such a trace."""

    def solve(*args, original=search.solve, **kwargs):
        if hinted_sizes():
            raise error
        return original(*args, **kwargs)

    return mock.patch.object(search, "solve", solve)


class LiveBytes(TorchDispatchMode):
    """The most bytes of tensors that are alive after any op."""

    def __init__(self, *tensors):
        super().__init__()
        self.storages, self.peak = torch.utils.weak.WeakIdKeyDictionary(), 0
        self.note(tensors)

    def note(self, tensors):
        for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
            self.storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.storages.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.note(result)
        return result


@on_ranks(2)
def test_the_budget_holds_at_every_size_and_only_a_size_that_cannot_fit_is_refused(mesh):
    layers = nn.Sequential(*(mlp(16, 128) for _ in range(6)))
    twin, options = Net(lambda m, x: m.layers(x).mean(), layers=layers), {"optimizer": "sgd"}
    with pytest.raises(autoshard.MemoryBudgetError) as caught:
        autoshard.make_plan(twin, (2,), torch.empty(700, 16), memory_budget=1, offload=False, **options)
    budget = int(1.1 * caught.value.smallest)
    model = parallelize(twin, mesh, memory_budget=budget, **options)
    for count in (100, 120, 200, 300, 450, 700, 600, 50):
        x = torch.randn(2 * count, 16)
        train_both(mesh, model, twin, x)
        mine = rows(mesh, x).clone()
        with LiveBytes(*model.parameters(), mine) as live:
            model(mine).backward()
        model.zero_grad()
        assert live.peak <= budget, count
    assert made(model)[0] == 2 < made(model)[1]
    with pytest.raises(autoshard.MemoryBudgetError):
        model(torch.randn(4000, 16))
    train_both(mesh, model, twin, x)


@pytest.mark.slow
@on_ranks(2)
def test_the_plan_of_a_symbolic_program_is_an_ordinary_plan(mesh, tmp_path):
    twin = language_model(heads=1)
    options = {"batch_axes": (), "cost_model": FreeLinks.preset("cpu")}
    model = parallelize(twin, mesh, **options)
    for length in (5, 7):
        model(tokens(1, length))
    plan, path = model._engine.latest.step.plan, tmp_path / f"{place(mesh)}.json"
    assert plan.inputs == ("int64[1, 8]",)
    assert plan.replan(reshard_after_forward=True).flops == plan.flops
    plan.save(path)
    again = parallelize(twin, mesh, tokens(1, 8), plan=autoshard.Plan.load(path), **options)
    assert again.plan.placements == plan.placements
    train_on_the_same_rows(again, twin, tokens(1, 8))


@on_ranks(2)
def test_one_seed_drops_the_same_with_and_without_gradients_at_every_size(mesh):
    twin = Net(lambda m, x: m.second(F.dropout(m.first(x))), first=nn.Linear(8, 16), second=nn.Linear(16, 8))
    model = parallelize(twin, mesh, batch_axes=(), cost_model=random_costs(1))
    for length in (4, 6, 7, 100):
        x, outputs = torch.randn(2, length, 8), []
        for mode in (torch.no_grad, contextlib.nullcontext):
            torch.manual_seed(length)
            with mode():
                outputs.append(model(x))
        close(*outputs)
        assert not torch.allclose(outputs[0], model(x))
    assert made(model)[0] == 4


@on_ranks(2)
def test_forwards_of_different_sizes_may_precede_their_backwards(mesh):
    twin = language_model()
    model = parallelize(twin, mesh, cost_model=random_costs(3))
    batches = [tokens(4, length) for length in (4, 6, 9, 5)]
    for net, mine in ((model, [rows(mesh, batch) for batch in batches]), (twin, batches)):
        losses = [net(batch) for batch in mine]
        for index in (1, 3, 0, 2):
            losses[index].backward()
    step_both(model, twin, 1e-9)
    assert made(model) == (2, 2, 2)


@on_ranks(2)
def test_ranks_that_differ_in_a_symbolic_size_get_an_error_and_can_go_on(mesh):
    twin = mlp()
    model = parallelize(twin, mesh, constraints={"*": (Replicate(),)})
    for length in (3, 5):
        train_both(mesh, model, twin, torch.randn(4, length, 8))
    with refused(r"(?s)ranks differ.*\[2, 6, 8\].*\[2, 7, 8\]"):
        model(torch.ones(2, 6 + place(mesh), 8))
    losses = [model(torch.randn(2, length, 8)).sum() for length in (6, 7)]
    with refused("out of step"):
        losses[place(mesh)].backward()
    train_both(mesh, model, twin, torch.randn(4, 7, 8))
    assert made(model) == (2, 2, 2)


@on_ranks(2)
def test_a_shared_input_may_change_its_size_and_even_have_that_of_the_batch(mesh):
    twin = Net(lambda m, x, table: m.net(x) @ table.T, net=mlp())
    model = parallelize(twin, mesh)
    for count, entries in [(2, 5), (3, 7), (4, 4), (6, 3)]:
        x, table = torch.randn(2 * count, 8), torch.randn(entries, 8)
        close(gather(mesh, model(rows(mesh, x), table)).flatten(0, 1), twin(x, table))
    assert made(model)[0] == 2
    with refused("input args.1 differs"):
        model(rows(mesh, x), torch.randn(9, 8) + place(mesh))


def test_an_op_is_split_only_as_its_backward_op_can_be():
    """Under a mask, forward can split positions unevenly. Backward cannot, since it sums over the padding."""
    with mock.patch.object(space, "strategy_for", side_effect=space.strategy_for) as strategy_for:
        real = strategy_for.side_effect
        strategy_for.side_effect = lambda node, rule, picks, mesh: (
            None if node.backward and any(pick and pick[0] == 0 for pick in picks) else real(node, rule, picks, mesh)
        )
        model = Net(lambda m, x: F.scaled_dot_product_attention(x * m.w, x, x, dropout_p=0.5).sum(), w=weight(8))
        plan = autoshard.make_plan(model, (2,), (torch.ones(2, 2, 16, 8),), cost_model=FreeLinks.preset("cpu"))
    analysis = plan.solver.planner.analysis
    (forward,) = analysis.joint.twins.values()
    assert plan.decisions.picks[analysis.joint.nodes.index(forward)][0][0] != 0
