"""Every strategy of every built-in rule, on simulated shards, against the whole op."""

import pytest
import torch

from autoshard.graph.layout import MAX, REPLICATE, SUM, Shard
from autoshard.rules import rule_for
from autoshard.rules.expansion import strategy_following
from autoshard.rules.oracle import SampleCall, check
from autoshard.rules.registry import RULES
from tests.rule_samples import SAMPLES, aten, counting, f, ints

# An ignored module runs on each rank's rows by definition, so it has no whole result to compare with.
UNSAMPLED = ("autoshard.rules.custom", "autoshard.rules.table.ignored")
# Capture makes these ops from whole parts of a model, so each has a test file in which models run on ranks.
FUSED = ("experts", "logit_sums", "logit_sums_backward", "tiled_attention", "tiled_attention_backward", "mask_spans")
FUSED += ("quantised_linear", "dequantise")
BUILT_IN = [str(op) for op, function in RULES.items() if function.__module__ not in UNSAMPLED]
BUILT_IN = [name for name in BUILT_IN if name not in [f"autoshard.{op}.default" for op in FUSED]]


def example_of(op, *args, **kwargs):
    example = SampleCall(op, args, kwargs)
    given = [item for arg in args for item in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(item)]
    for value, tensor in zip(example.node.operands, given, strict=True):
        value.counts_along = getattr(tensor, "counts_along", None)
    return example


def test_every_rule_has_a_sample():
    unsampled = set(BUILT_IN) - set(map(str, SAMPLES))
    # A rule may name an op that the installed release of its library lacks.
    assert not [name for name in unsampled if hasattr(getattr(torch.ops, name.split(".")[0]), name.split(".")[1])]


@pytest.mark.parametrize("op", SAMPLES, ids=str)
def test_every_strategy_gives_the_whole_result(op):
    for args, kwargs in SAMPLES[op]:
        example = example_of(op, *args, **kwargs)
        rule = rule_for(example.node)
        assert not rule.fallback
        splits = any(factor.size > 1 and not factor.whole for factor in rule.factors)
        assert check(example, rule) >= splits


@pytest.mark.parametrize("flips", [(True, False), (False, True), (True, True)])
def test_products_with_folded_transposes(flips):
    example = example_of(aten.addmm.default, f(2), f(6, 4), f(4, 2))
    example.node.kwargs["transposed"] = flips
    for index in (1, 2):
        if flips[index - 1]:
            example.operands[index] = example.operands[index].T
            example.node.operands[index].shape = tuple(example.operands[index].shape)
    assert check(example, rule_for(example.node))


@pytest.mark.parametrize(
    ("op", "args", "given", "result"),
    [
        (aten.split_with_sizes.default, (f(2, 32), [16, 8, 8], 1), Shard(1, 4), Shard(1, 4)),
        (aten.slice.Tensor, (f(2, 24), 1, 8, 16), Shard(1, 4), Shard(1, 4)),
        (aten.embedding.default, (f(12, 2), ints(12, 4)), Shard(0, 6), SUM),
        (aten.gather.default, (f(4, 12), 1, ints(12, 4, 1)), Shard(1, 6), SUM),
        (aten.amax.default, (f(4, 12), [1]), Shard(1, 6), MAX),
        (aten.index.Tensor, (f(4, 6), [counting((4, 1), 0), ints(6, 4, 2)]), Shard(0, 2), Shard(0, 2)),
        (aten.index_select.default, (f(4, 6), 0, counting((4,), 0)), Shard(0, 2), Shard(0, 2)),
        (aten.mul.Tensor, (f(4), 2.0), SUM, SUM),
        (aten.add.Tensor, (f(4), 2.0), SUM, REPLICATE),
        (aten.clamp.default, (f(4), 0.0), SUM, REPLICATE),
    ],
)
def test_the_first_operand_is_taken_as_it_lies(op, args, given, result):
    node = example_of(op, *args).node
    assert strategy_following(node, rule_for(node), 0, (given,), (2,)).results[0] == (result,)
