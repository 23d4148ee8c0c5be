"""Layers of experts in random spellings, under random routers and every way to split them, beside one process.

`python -m tests.capture.test_random_routers FIRST LAST` sweeps more seeds.
"""

import random
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401, for a grouped product in any dtype
from torch import nn

import autoshard
from autoshard.kernels import routing
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import EXCHANGE, LOCAL, MASKED, OWN, WIDTH
from tests.ranks import launch
from tests.twins import (
    beside_ddp,
    forcing,
    on_ranks,
    parallelize,
    picked,
    refused,
    rows,
    train_both,
    train_like_ddp,
    weight,
)

COUNT, HIDDEN, TOP, EXTRA = 4, 8, 2, 2  # EXTRA experts compute nothing


def slots(keys):
    return torch.arange(keys.shape[0])


def scattered(keys, bins):
    return torch.zeros(bins, dtype=torch.long).scatter_add(0, keys, torch.ones_like(keys))


# Each of these gets the keys, the sorted keys and the order.
TOKENS = {
    "floor": lambda keys, ordered, order: order // TOP,
    "trunc": lambda keys, ordered, order: order.int().div(TOP, rounding_mode="trunc").long(),
    "looked up": lambda keys, ordered, order: (slots(keys) // TOP)[order],
    "repeated": lambda keys, ordered, order: torch.arange(keys.shape[0] // TOP).repeat_interleave(TOP).gather(0, order),
}
INVERSES = {
    "argsort": lambda keys, ordered, order: order.argsort(),
    "put": lambda keys, ordered, order: torch.empty_like(order).index_put_((order,), slots(keys)),
    "scatter": lambda keys, ordered, order: torch.zeros_like(order).scatter(0, order, slots(keys)),
}
OFFSETS = {
    "equal": lambda keys, ordered, order: (torch.arange(COUNT)[:, None] == keys).sum(1).cumsum(0),
    "histc": lambda keys, ordered, order: ordered.float().histc(COUNT, 0, COUNT - 1).cumsum(0),
    "closed histc": lambda keys, ordered, order: keys.float().histc(COUNT, 0, COUNT).cumsum(0),  # COUNT is in the last
    "one hot": lambda keys, ordered, order: F.one_hot(keys.view(-1, TOP), COUNT + EXTRA).sum((0, 1))[:COUNT].cumsum(0),
    "scatter": lambda keys, ordered, order: scattered(keys, COUNT + EXTRA).cumsum(0)[:COUNT],
    # These three give negative keys to the first expert.
    "right": lambda keys, ordered, order: torch.searchsorted(ordered, torch.arange(COUNT), right=True),
    "left": lambda keys, ordered, order: torch.searchsorted(keys[order], torch.arange(1, COUNT + 1)),
    "at most": lambda keys, ordered, order: (keys[:, None] <= torch.arange(COUNT)).sum(0),
}
TAKE_NEGATIVES = ("right", "left", "at most")
# What becomes of the rows, given their inputs, their results, and whether they have no expert.
ENDINGS = {
    "plain": lambda x, y, idle: y,
    "residual": lambda x, y, idle: x + y,
    "masked": lambda x, y, idle: (x + y).masked_fill(idle, 0.0),
    "identity": lambda x, y, idle: torch.where(idle, x, y),
}
# These look right for most keys or for few rows, and so would pass a trial on samples.
TRAPS = {
    "a key that moves the offsets": {
        "offsets": lambda k, s, o: OFFSETS["right"](k, s, o) - (k == 5).any() * (s[0] < 0)
    },
    "a capacity": {"offsets": lambda k, s, o: scattered(k, COUNT + EXTRA)[:COUNT].clamp(max=9).cumsum(0)},
    "a key that changes the tokens": {"tokens": lambda k, s, o: (o // TOP) * (s != 5)},
    "a key that changes the inverse": {"inverse": lambda k, s, o: o.argsort() * (k != 5)},
    "a mask that counts rows": {"idle": lambda k, s, o: (s >= COUNT).cumsum(0) > 2, "ending": ENDINGS["identity"]},
    "a mask in the order of the slots": {"idle": lambda k, s, o: k >= COUNT, "ending": ENDINGS["identity"]},
    "a split sized for the traced rows": {"ending": lambda x, y, idle: y.split(y.shape[0])[0]},
    "the last expert's bias for rows without one": {"bias": lambda k, s, o: s.clamp(max=COUNT - 1)},
}


class Layer(nn.Module):
    """The caller gives each token's experts, unless the layer has `choices` to pick them from."""

    def __init__(self, choices=None, **parts):
        super().__init__()
        self.choices, self.gate = choices, nn.Linear(HIDDEN, choices or TOP)
        self.up, self.down = weight(COUNT, HIDDEN, 16), weight(COUNT, 16, HIDDEN)
        self.bias = weight(COUNT, 16) if parts.get("bias") else None
        self.down.data /= 4
        usual = {"tokens": TOKENS["floor"], "inverse": INVERSES["argsort"], "offsets": OFFSETS["equal"]}
        self.parts = usual | {"ending": ENDINGS["residual"], "idle": lambda k, s, o: s >= COUNT} | parts

    def forward(self, x, chosen):
        gates, product = self.gate(x).softmax(-1), torch.ops.transformers.grouped_mm_fallback
        if self.choices:
            gates, chosen = gates.topk(TOP)
        keys = chosen.flatten()
        sort = keys, *keys.sort(stable=True)
        offsets, given = self.parts["offsets"](*sort).int(), x[self.parts["tokens"](*sort)]
        hidden = product(given, self.up, offsets)
        if self.bias is not None:
            hidden = hidden + self.bias[self.parts["bias"](*sort)]
        y = self.parts["ending"](given, product(hidden.tanh(), self.down, offsets), self.parts["idle"](*sort)[:, None])
        y = y * gates.flatten()[sort[2]].unsqueeze(1)
        return y[self.parts["inverse"](*sort)].view(-1, TOP, HIDDEN).sum(1)


def random_layer(draw):
    """A layer, and the keys that it can take."""
    offsets, choices = draw.choice(list(OFFSETS)), draw.choice([None, None, COUNT, COUNT + EXTRA])
    parts = {
        "offsets": OFFSETS[offsets],
        "tokens": draw.choice(list(TOKENS.values())),
        "inverse": draw.choice(list(INVERSES.values())),
        "ending": draw.choice(list(ENDINGS.values())),
        "idle": draw.choice([lambda k, s, o: s >= COUNT, lambda k, s, o: (k > COUNT - 1)[o]]),
    }
    if choices == COUNT:
        parts["bias"] = draw.choice([None, lambda k, s, o: s, lambda k, s, o: s.clamp(max=COUNT - 1)])
    return Layer(choices, **parts), range(-2 * (offsets in TAKE_NEGATIVES), COUNT + EXTRA)


def random_keys(draw, keys, tokens):
    """Each half of the batch favours a few keys of its own, so that some ranks overflow and others get nothing."""
    halves = [draw.sample(keys, draw.choice([1, 2, len(keys)])) for _ in range(2)]
    return torch.tensor([draw.choices(halves[2 * token // tokens], k=TOP) for token in range(tokens)])


def check_seed(mesh, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    twin, keys = random_layer(draw)
    factors = tuple(draw.choice([LOCAL, EXCHANGE, EXCHANGE, MASKED, WIDTH]) for _ in mesh.shape)
    with forcing(EXPERTS, factors), mock.patch.object(routing, "_LEAST_CHUNK_BYTES", 1 if seed % 2 else 2**30):
        model = parallelize(twin, mesh)
        for _ in range(4):
            tokens = 6 * mesh.size()
            train_both(mesh, model, twin, torch.randn(tokens, HIDDEN), random_keys(draw, keys, tokens), tolerance=1e-4)
    assert picked(model, EXPERTS) == {factors}, seed


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("shape", "first"), [((2,), 0), ((2, 2), 3), ((2,), 6), ((2,), 9), ((2, 2), 12), ((4,), 15)])
@on_ranks()
def test_random_routers_match_one_process(mesh, first):
    for seed in range(first, first + 3):
        check_seed(mesh, seed)


@on_ranks(2)
def test_rows_without_an_expert_on_ranks_with_their_own_batches(mesh):
    def batch(size):
        return {"x": torch.randn(4 + size, HIDDEN), "chosen": torch.randint(COUNT + EXTRA, (4 + size, TOP))}

    with forcing(EXPERTS, (OWN,)):
        model, ddp = beside_ddp(Layer(ending=ENDINGS["identity"]), mesh)
        train_like_ddp(mesh, model, ddp, batch)
    assert picked(model, EXPERTS) == {(OWN,)}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_cannot_be_proven_stays_as_it_is_and_is_reported(trap):
    inputs = torch.randn(4, HIDDEN), torch.zeros(4, TOP, dtype=torch.long)
    with pytest.warns(autoshard.AutoshardWarning, match=r"test_random_routers.py:\d+\) is not part of a layer"):
        assert not picked(autoshard.make_plan(Layer(**TRAPS[trap]), (2,), inputs), EXPERTS)


@pytest.mark.parametrize(
    ("factor", "parts", "key"),
    [(LOCAL, {}, -1), (EXCHANGE, {}, -1), (MASKED, {"bias": "sorted"}, COUNT)],
    ids=["local", "exchange", "masked"],
)
@on_ranks(2)
def test_a_key_that_would_shift_the_groups_or_miss_a_table_is_refused(mesh, factor, parts, key):
    twin, chosen = Layer(**dict.fromkeys(parts, lambda k, s, o: s)), torch.randint(COUNT, (8, TOP))
    chosen[[0, -1] if factor == LOCAL else 0, 0] = key  # ranks that share out the experts all learn of it
    with forcing(EXPERTS, (factor,)), refused("Give a row that has no expert the number of experts"):
        parallelize(twin, mesh)(rows(mesh, torch.randn(8, HIDDEN)), rows(mesh, chosen))


def sweep(mesh, first, last):
    warnings.simplefilter("error", autoshard.AutoshardWarning)
    for seed in range(first, last + 1):
        check_seed(mesh, seed)


if __name__ == "__main__":
    import test_random_routers  # the ranks need a module that they can import

    for shape in ((2,), (2, 2)):
        launch(test_random_routers.sweep, shape, *map(int, sys.argv[1:]), timeout=3600)
