"""Ranks pass different lengths, and get the result of the padded, joined batch."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.jobs import tiny_llama
from tests.twins import Net, close, mlp, on_ranks, parallelize, place, refused, step_both


def text(rank, length):
    ids = torch.randint(3, 33, (2, length), generator=torch.Generator().manual_seed(rank + length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def joined(batches, **values):
    def pad(key, tensor):
        lacking = max(batch[key].shape[1] for batch in batches) - tensor.shape[1]
        return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, lacking), value=values.get(key, 0))

    return {key: torch.cat([pad(key, batch[key]) for batch in batches]) for key in batches[0]}


def compare(mesh, parallel, twin, batches, length):
    rank = place(mesh)
    ours, theirs = parallel(**batches[rank]), twin(**joined(batches, labels=-100))
    close(ours.loss, theirs.loss)
    close(ours.logits, theirs.logits[2 * rank : 2 * rank + 2, :length])
    (ours.loss + ours.logits[:, :3].mean()).backward()
    (theirs.loss + theirs.logits[:, :3].mean()).backward()
    step_both(parallel, twin)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shape", [(2,), (3,)])
@on_ranks()
def test_a_stock_collators_batches(mesh):
    twin = tiny_llama(use_cache=False)
    parallel = parallelize(twin, mesh, param_fraction=0.6)
    for lengths in ((5, 9, 7), (11, 6, 11), (8, 8, 8)):
        batches = [text(rank, length) for rank, length in enumerate(lengths[: mesh.size()])]
        compare(mesh, parallel, twin, batches, lengths[place(mesh)])
    assert parallel._engine.builder.traces == 1


@pytest.mark.slow
@on_ranks(2)
def test_an_encoder_decoder_has_two_lengths(mesh):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=33, decoder_start_token_id=0, use_cache=False, **sizes)
    twin = transformers.T5ForConditionalGeneration(config)
    parallel = parallelize(twin, mesh, param_fraction=0.6)
    for sources, targets in (((5, 9), (7, 4)), ((6, 6), (6, 8))):
        batches = [text(rank, sources[rank]) | {"labels": text(rank, targets[rank])["labels"]} for rank in range(2)]
        compare(mesh, parallel, twin, batches, targets[place(mesh)])


@on_ranks(2)
def test_pad_values_and_an_inputs_gradient(mesh):
    twin = Net(lambda s, x, keep: s.net(x) * (keep[..., None] * x).sum(1, keepdim=True) + x.mean(), net=mlp())
    parallel, rank = parallelize(twin, mesh, param_fraction=0.6, pad_values={"x": 2.0, "keep": 0}), place(mesh)
    batches = [{"x": torch.randn(2, n, 8, requires_grad=True), "keep": torch.ones(2, n)} for n in (3, 6)]
    mine = batches[rank]["x"].detach().requires_grad_()
    ours, theirs = parallel(x=mine, keep=batches[rank]["keep"]), twin(**joined(batches, x=2.0))
    parts = [theirs[:2, :3], theirs[2:]]
    close(ours, parts[rank])
    ours.sum().backward()
    (sum(part.sum() for part in parts) / 2).backward()
    close(mine.grad, 2 * batches[rank]["x"].grad, 1e-4)
    step_both(parallel, twin, 1e-4)


@on_ranks(2)
def test_other_differences_are_refused_with_the_remedy(mesh):
    parallel, rank = parallelize(tiny_llama(use_cache=False), mesh), place(mesh)
    batch = text(rank, 5 + rank)
    with refused("join_batches=False"):
        parallel(input_ids=batch["input_ids"])
    with refused("join_batches=False"):
        parallel(**{key: tensor[: 1 + rank] for key, tensor in batch.items()})
    assert parallel(**batch).logits.shape == (2, 5 + rank, 33)


TWICE = {
    "cat": lambda x: torch.cat([x, x.sin()], 1),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "stack": lambda x: torch.stack([x, x.sin()], 1).flatten(1, 2),
    "appended": lambda x: torch.cat([x, x[:, :1]], 1),
}


@pytest.mark.parametrize("name", TWICE)
@on_ranks(2)
def test_an_output_with_padding_inside_is_refused(mesh, name):
    model = Net(lambda s, x: TWICE[name](s.net(x)), net=mlp())
    with refused("cannot be cut back"):
        parallelize(model, mesh, pad_values={"x": 0})(x=torch.randn(2, 3 + place(mesh), 8))


@pytest.mark.parametrize("values", [{"y": 0}, {"x": "0"}, ["x"]], ids=str)
@on_ranks(2)
def test_pad_values_are_checked(mesh, values):
    with refused("pad_values"):
        parallelize(mlp(), mesh, pad_values=values)


def masked_mean(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def attend(hidden, mask):
    scores = (hidden @ hidden.mT).masked_fill(mask[:, None] == 0, -torch.inf)
    return scores.softmax(-1) @ hidden


def pick(hidden, positions):
    return hidden[torch.arange(len(hidden)), positions]


def convolve(hidden):
    return F.conv1d(hidden.mT, torch.ones(8, 8, 3), padding=2).mT


POOLING = {  # with whether padding leaves the result alone
    "the last position": (lambda hidden, mask: hidden[:, -1], False),
    "a masked mean": (masked_mean, True),
    "a plain mean": (lambda hidden, mask: hidden.mean(1), False),
    "the last real position": (lambda hidden, mask: hidden[torch.arange(len(mask)), mask.sum(1) - 1], True),
    "before a marker": (lambda hidden, mask: pick(hidden, mask.argmax(1) - 1), False),
    "the same, clamped": (lambda hidden, mask: pick(hidden, (mask.argmax(1) - 1).clamp(min=0)), True),
    "a chosen negative index": (lambda hidden, mask: pick(hidden, torch.where(mask[:, 0] > 0, -1, 0)), False),
    "a negated count": (lambda hidden, mask: pick(hidden, -mask.sum(1)), False),
    "a count, cast": (lambda hidden, mask: pick(hidden, mask.bool().sum(1).int() - 1), True),
    "masked attention": (attend, True),
    "unmasked attention": (lambda hidden, mask: F.scaled_dot_product_attention(*[hidden[:, None]] * 3)[:, 0], False),
    "a maximum": (lambda hidden, mask: hidden.amax(1), False),
    "a masked maximum": (lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -1e9).amax(1), True),
    "a tail": (lambda hidden, mask: hidden[:, -2:].sum(1), False),
    "an index from the end": (lambda hidden, mask: hidden[:, torch.tensor([-1])], False),
    "the length": (lambda hidden, mask: hidden / hidden.shape[1], False),
    "a flip": (lambda hidden, mask: hidden.flip(1).cumsum(1)[:, 0], False),
    "a causal convolution": (lambda hidden, mask: convolve(hidden)[:, : mask.shape[1]], True),
    "a centred convolution": (lambda hidden, mask: convolve(hidden)[:, 1:-1], False),
    "a running sum": (lambda hidden, mask: hidden.cumsum(1), True),
}


@pytest.mark.parametrize("name", POOLING)
@on_ranks(2)
def test_automatic_padding_changes_no_result(mesh, name):
    pool, is_safe = POOLING[name]
    twin = Net(lambda s, input_ids, attention_mask: pool(s.net(s.embed(input_ids)), attention_mask), net=mlp())
    twin.embed, batch = torch.nn.Embedding(33, 8), text(place(mesh), 5 + 3 * place(mesh))
    del batch["labels"]
    if is_safe:
        close(parallelize(twin, mesh)(**batch), twin(**batch))
    else:
        with refused("padding.*join_batches=False"):
            parallelize(twin, mesh)(**batch)


SMALL = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
HEADS = {
    "bert": ("AutoModelForSequenceClassification", {}),
    "llama": ("AutoModelForSequenceClassification", {"pad_token_id": 0}),
    "gpt2": ("AutoModelForCausalLM", {}),
    "mixtral": ("AutoModelForCausalLM", {"num_key_value_heads": 1, "num_local_experts": 4}),
    "mistral": ("AutoModelForCausalLM", {"num_key_value_heads": 1, "sliding_window": 3}),
    "roberta": ("AutoModelForMaskedLM", {}),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", HEADS)
@on_ranks(2)
def test_transformers_models_pass_the_check_of_the_padding(mesh, kind, attention):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **HEADS[kind][1], use_cache=False)
    twin = getattr(transformers, HEADS[kind][0]).from_config(config, attn_implementation=attention).eval()
    batch = text(place(mesh), 5 + 3 * place(mesh))
    del batch["labels"]
    ours, theirs = (model(**batch).logits for model in (parallelize(twin, mesh), twin))
    real = batch["attention_mask"].bool() if ours.ndim == 3 else ...
    close(ours[real], theirs[real])


@pytest.mark.slow
@on_ranks(2)
def test_the_loss_in_chunks_passes_the_check_of_the_padding(mesh):
    twin, batches = tiny_llama(use_cache=False), [text(rank, 5 + 3 * rank) for rank in range(2)]
    loss = parallelize(twin, mesh, loss_only=True)(**batches[place(mesh)]).loss
    close(loss, twin(**joined(batches, labels=-100)).loss)
