"""Models built on meta, and pretrained weights."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import autoshard
from autoshard import AutoshardError, AutoshardWarning
from tests.jobs import assert_same, batch, build, tiny_llama, train, wrap


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def hold(model, mesh, **options):
    return autoshard.auto_parallelize(model, mesh, backend="eager", **options)


def stack():
    return nn.Sequential(nn.Embedding(11, 8, padding_idx=9), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


def _same_as_one_process(mesh):
    torch.manual_seed(5)
    reference = stack()
    for examples in (None, (batch(0, mesh),)):
        torch.manual_seed(5 + 100 * mesh.get_rank())
        model = on_meta(stack)
        before = list(model.parameters())
        constraints = {"0.weight": (Shard(0),) * mesh.ndim, "1.weight": (Shard(1),) * mesh.ndim}
        model = hold(model, mesh, example_inputs=examples, constraints=constraints)
        assert all(a is b and isinstance(a, nn.Parameter) for a, b in zip(model.parameters(), before, strict=True))
        assert before[1].numel() == 48 and before[1].to_local().numel() == 48 // mesh.size()
        assert_same(model, reference)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_values_are_those_of_one_process_with_the_first_ranks_seed(ranks, shape):
    ranks.run(_same_as_one_process, shape)


def _optimizer_first(mesh, dtensors):
    def init(module):
        module.to_empty(device="cpu", recurse=False)
        for tensor in module.parameters(recurse=False):
            tensor.data = torch.randn_like(tensor) + mesh.get_rank()
        if hasattr(module, "calls"):
            module.calls = torch.tensor(7)

    model = on_meta(build)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.3)
    model = wrap(model, mesh, planned=False, param_init_fn=init, dtensor_params=dtensors)
    assert model.head.weight is model.embed.weight
    assert not model.frozen.requires_grad and model.calls == 7
    reference = build()
    reference.load_state_dict(model.full_state_dict())
    theirs = torch.optim.Adagrad(reference.parameters(), lr=0.1, initial_accumulator_value=0.3)
    assert train(model, optimizer, range(2), mesh) == pytest.approx(train(reference, theirs, range(2)))
    assert_same(model, reference)


@pytest.mark.parametrize("dtensors", [False, True])
def test_param_init_fn_with_an_optimizer_built_first(ranks, dtensors):
    ranks.run(_optimizer_first, (2,), dtensors)


class Rescaled(nn.Module):
    """Its initialiser goes back to its children's weights, and needs each of them whole."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.attention = nn.MultiheadAttention(6, 2)
        self.rnn = nn.LSTM(2, 2)
        self.register_buffer("order", torch.empty(5, dtype=torch.int64), persistent=False)
        self.mask = torch.empty(3, dtype=torch.bool)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        for layer in self.layers:
            layer.weight /= layer.weight.norm()
        self.layers[0].weight += self.layers[2].weight.T
        self.order = torch.arange(5)
        self.mask[:2], self.mask[2] = True, False


def _parents(mesh):
    torch.manual_seed(1)
    reference = Rescaled()
    torch.manual_seed(1)
    model = hold(on_meta(Rescaled), mesh)
    assert_same(model, reference)
    assert (model.order.tolist(), model.mask.tolist()) == ([0, 1, 2, 3, 4], [True, True, False])


def test_a_parent_may_initialise_its_children(ranks):
    ranks.run(_parents, (2, 2))


class Careless(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.half_done = nn.Parameter(torch.ones(4))
        self.scaled = nn.Parameter(torch.ones(4))
        self.register_buffer("steps", torch.arange(4), persistent=False)
        self.register_buffer("flags", torch.ones(4, dtype=torch.bool))
        self.register_buffer("codes", torch.ones(16, dtype=torch.uint8))
        self.table = torch.ones(2)

    @torch.no_grad()
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "table"):
            self.half_done[:2] = 1
            self.scaled *= 2
            self.flags = torch.empty(4, dtype=torch.bool)
            self.steps[1:] = 0


def _refusals(mesh):
    model = on_meta(Careless)
    with pytest.raises(AutoshardError, match=r"^half_done, scaled, steps, flags, codes, table: on meta"):
        hold(model, mesh, example_inputs=(torch.ones(2, 4),))

    def fill(module, fail=False):
        if fail and mesh.get_rank() == 1:
            raise ValueError("only here")
        for tensor in (*module.parameters(), *module.buffers(), module.table):
            tensor.fill_(1)

    with pytest.raises(AutoshardError, match="only here"):
        hold(model, mesh, param_init_fn=lambda module: fill(module, fail=True))
    with pytest.raises(AutoshardError, match=r"weight, bias.*param_init_fn leaves"):
        hold(model, mesh, param_init_fn=lambda module: module.to_empty(device="cpu"))
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers(), model.table))
    assert hold(model, mesh, param_init_fn=fill)(torch.ones(2, 4)).tolist() == [[5.0] * 4] * 2


def test_what_is_left_without_values_is_refused_by_name(ranks):
    ranks.run(_refusals, (2,))


def _mixed(mesh):
    torch.manual_seed(0)
    reference, model = Rescaled(), on_meta(Rescaled)
    if mesh.get_rank() == 0:
        model.layers[1].to_empty(device="cpu").load_state_dict(reference.layers[1].state_dict())
    state = hold(model, mesh).full_state_dict()
    assert torch.equal(state["layers.1.weight"], reference.layers[1].weight)
    assert state["layers.2.weight"].norm().item() == pytest.approx(1)


def test_real_tensors_are_kept_even_if_only_the_first_rank_has_them(ranks):
    ranks.run(_mixed, (2,))


def _hugging_face(mesh):
    import transformers

    config = transformers.GPT2Config(vocab_size=65, n_embd=64, n_layer=2, n_head=2, n_positions=16)
    model = hold(on_meta(transformers.GPT2LMHeadModel, config), mesh)
    state = model.full_state_dict()
    assert model.lm_head.weight is model.transformer.wte.weight
    assert state["transformer.h.1.mlp.c_fc.weight"].std().item() == pytest.approx(0.02, rel=0.05)
    assert state["transformer.h.1.mlp.c_proj.weight"].std().item() == pytest.approx(0.02 / math.sqrt(4), rel=0.05)
    assert not torch.equal(*state["transformer.h.0.mlp.c_fc.weight"].chunk(2, 1))

    def only_parameters(module):
        for parameter in module.parameters(recurse=False):
            nn.init.ones_(parameter)

    for init in (only_parameters, None):
        model = hold(on_meta(tiny_llama, tie_word_embeddings=True, pad_token_id=30), mesh, param_init_fn=init)
        assert torch.equal(model.model.rotary_emb.inv_freq, tiny_llama().model.rotary_emb.inv_freq)
        assert model.full_state_dict()["lm_head.weight"][30].tolist() == [1.0 if init else 0.0] * 16


def test_hugging_face_models_use_their_own_initialisation(ranks):
    ranks.run(_hugging_face, (2,))


def _pretrained(mesh, folder, state):
    model = hold(on_meta(tiny_llama, tie_word_embeddings=True), mesh)
    blank = model.full_state_dict()
    for source in ("whole/model.safetensors", "pieces", "pieces/model.safetensors.index.json", "base"):
        model.load_state_dict(blank)
        assert autoshard.load_pretrained(model, folder / source) == ([], [])
        torch.testing.assert_close(model.full_state_dict(), state, rtol=0, atol=0)
    model.load_state_dict(blank)
    for source, cause in [("cut", "truncated"), ("wide", "size mismatch"), ("absent", "missing")]:
        with pytest.raises(AutoshardError, match=cause):
            autoshard.load_pretrained(model, folder / source)
    torch.testing.assert_close(model.full_state_dict(), blank, rtol=0, atol=0)

    untied = hold(on_meta(tiny_llama), mesh)
    with pytest.raises(AutoshardError, match=r"Missing key.* lm_head.weight"):
        autoshard.load_pretrained(untied, folder / "base")
    assert autoshard.load_pretrained(untied, folder / "base", strict=False).missing_keys == ["lm_head.weight"]


def test_pretrained_files_load_into_shards(ranks, tmp_path):
    reference = tiny_llama(tie_word_embeddings=True)
    reference.save_pretrained(tmp_path / "whole")
    reference.save_pretrained(tmp_path / "pieces", max_shard_size=4000)
    reference.model.save_pretrained(tmp_path / "base")
    tiny_llama(intermediate_size=48).save_pretrained(tmp_path / "wide")
    (tmp_path / "cut").write_bytes((tmp_path / "whole/model.safetensors").read_bytes()[:-10])
    ranks.run(_pretrained, (2,), tmp_path, reference.state_dict())
    tiny_llama(num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(tmp_path / "deep")
    with pytest.warns(AutoshardWarning, match="no place for model.layers.1"):
        autoshard.load_pretrained(reference, tmp_path / "deep")


class OwnInit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(16, 8), nn.Linear(8, 8))

    def init_weights(self, std=0.02):
        nn.init.normal_(self[0].weight, std=std)
        self[1].weight.data.zero_()
        nn.init.ones_(self[1].bias)


class NeedsArguments(OwnInit):
    def init_weights(self, std):
        super().init_weights(std)


class InitsEachModule(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(16, 8), nn.Linear(8, 8))
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.weight)


class ZeroesInConstructor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(16, 8), nn.Linear(8, 8))
        nn.init.zeros_(self[1].weight)


def _own_initialisation(mesh):
    torch.manual_seed(3)
    reference = on_meta(OwnInit).to_empty(device="cpu")
    reference.init_weights()
    torch.manual_seed(3)
    assert_same(hold(on_meta(OwnInit), mesh), reference)
    assert not hold(on_meta(lambda: nn.Sequential(OwnInit())), mesh).full_state_dict()["0.1.weight"].any()
    assert not hold(on_meta(InitsEachModule), mesh).full_state_dict()["1.weight"].any()
    for kind in (NeedsArguments, ZeroesInConstructor):
        with pytest.raises(AutoshardError, match=r"init_weights\(\).*param_init_fn"):
            hold(on_meta(kind), mesh)


def test_a_models_own_initialisation_is_run_or_asked_for(ranks):
    ranks.run(_own_initialisation, (2,))


class Edited(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8)
        if way == "tied":
            self.head.weight = self.embed.weight
            nn.init.normal_(self.embed.weight, std=0.02)


class ThroughData(Edited):
    def __init__(self, way):
        super().__init__(way)
        self.head.weight.data.zero_()


class Replaced(Edited):
    def __init__(self, way):
        super().__init__(way)
        self.head.weight = nn.Parameter(torch.zeros(8, 8))


def _constructors_writes(mesh):
    for kind, way in ((Edited, "tied"), (ThroughData, ""), (Replaced, "")):
        with pytest.raises(AutoshardError, match=r"weight: on meta.*cannot be repeated"):
            hold(on_meta(kind, way), mesh)
    assert hold(on_meta(Edited, ""), mesh).full_state_dict()["head.weight"].any()


def test_what_a_constructor_does_to_a_childs_weight_is_never_dropped(ranks):
    ranks.run(_constructors_writes, (2,))
