"""register_rule and check_rule, as a user calls them."""

import pytest
import torch

from autoshard.errors import AutoshardError
from autoshard.rules.custom import Annotation, check_rule, register_rule
from autoshard.rules.registry import RULES
from tests.rule_samples import f


@torch.library.custom_op("rule_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, shift: float = 0.0, *, softmax: bool = False) -> torch.Tensor:
    result = x @ weight + shift
    return result.softmax(-1) if softmax else result


@torch.library.custom_op("rule_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.fixture(autouse=True)
def forget_rules():
    yield
    RULES.pop(torch.ops.rule_tests.project.default, None)


def annotate(note):
    register_rule(project)(lambda x, weight, shift, softmax: note)


def test_right_rules_pass():
    @register_rule(project)
    def _(x, weight, shift, *, softmax):
        assert (x.shape, x.ndim, x.dtype) == ((2, 6, 4), 3, torch.float64)
        if shift or softmax:
            return Annotation("...k,kn->...n", whole="kn" if softmax else "k")
        return Annotation("...k,kn->...n", linear=(0, 1))

    check_rule(project, f(2, 6, 4), f(4, 6))
    check_rule(torch.ops.rule_tests.project, f(2, 6, 4), f(4, 6), 1.0)
    check_rule(torch.ops.rule_tests.project.default, f(2, 6, 4), f(4, 6), softmax=True)


@pytest.mark.parametrize(
    ("note", "options", "strategy"),
    [
        ("mk,kn->mn", {"shift": 1.0}, r"float64\[6, 4\] as \(Shard\(dim=1.*gives float64\[6, 5\] as \(pending sum\)"),
        (Annotation("m_,__->m_", linear=(0,)), {"shift": 1.0}, r"takes float64\[6, 4\] as \(pending sum\)"),
        (Annotation("mk,kn->mn", linear=((0, 1),)), {}, r"float64\[4, 5\] as \(pending sum\)"),
        ("m_,_n->mn", {"softmax": True}, r"mesh of shape \(5,\)"),
        ("mk,__->m_", {}, "cannot be multiplied"),
    ],
)
def test_a_wrong_rule_fails_and_names_the_strategy(note, options, strategy):
    annotate(note)
    with pytest.raises(AutoshardError, match=strategy):
        check_rule(project, f(6, 4), f(4, 5), **options)


@pytest.mark.parametrize(
    ("note", "message"),
    [
        ("mk,kn", "needs one '->'"),
        ("mk->mn", "1 terms for 2 tensor arguments"),
        ("mk,kn->mn,m", "2 terms for 1 results"),
        ("bmk,kn->mn", "does not have the 2 dimensions"),
        ("...bmk,kn->mn", "does not have the 2 dimensions"),
        ("m(k),kn->mn", "may hold only letters"),
        ("mk,nk->mn", "'k' stands for both 4 and 5"),
        (Annotation("mk,kn->mn", whole="z"), r"`whole` names \['z'\]"),
        (Annotation("mk,kn->mn", linear=(2,)), "tensor arguments are 0 to 1"),
        (3, "it returned 3"),
        (None, "has no rule"),
        ("__,__->_n", "nothing was checked"),
    ],
)
def test_a_bad_annotation_is_explained(note, message):
    annotate(note)
    with pytest.raises(AutoshardError, match=message):
        check_rule(project, f(6, 4), f(4, 5))


@pytest.mark.parametrize(
    ("op", "message"), [(torch.relu, "not a single torch op"), (torch.ops.aten.add, "overload"), (double_, "changes")]
)
def test_only_functional_ops_take_rules(op, message):
    with pytest.raises(AutoshardError, match=message):
        register_rule(op)


def test_arguments_that_the_op_refuses_are_reported():
    with pytest.raises(AutoshardError, match="before any sharding"):
        check_rule(project, f(6, 4), f(5, 5))
