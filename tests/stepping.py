"""Small language models and batches for the tests of microbatches and pipelines."""

from unittest import mock

import torch
import transformers as hf
from torch.distributed.device_mesh import DeviceMesh

from autoshard.planner.fit.pipeline import PipelineFitter
from tests.twins import close, step_both

VOCABULARY = 48


def gpt2(layers=4, **changes):
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} | changes
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=layers, n_head=2, n_positions=32, **tokens, **rates))


def _decoder(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return sizes | {"vocab_size": VOCABULARY, "num_hidden_layers": layers}


def llama(layers=4, **changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_decoder(layers) | changes))


def t5(layers=2):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": layers, "vocab_size": VOCABULARY}
    return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes))


def mixtral(layers=4):
    """Its balancing loss is a product of two means over the whole batch."""
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_decoder(layers), **routing))


MODELS = {"gpt2": gpt2, "llama": llama, "t5": t5, "mixtral": mixtral}


def batch(seed, rows=8, length=12):
    """Each row has another number of tokens that count."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


_renamed = {}


def with_pipeline(mesh, axis=0):
    """The same mesh, with that axis named "pp"."""
    if (mesh, axis) not in _renamed:
        names = ["dp", "tp"][: mesh.ndim - 1]
        names.insert(axis, "pp")
        groups = mesh.get_all_groups()
        _renamed[mesh, axis] = DeviceMesh.from_group(groups, "cpu", mesh.mesh, mesh_dim_names=tuple(names))
    return _renamed[mesh, axis]


def own_rows(mesh, whole):
    """Rows differ along every axis but the pipeline's."""
    for axis, name in enumerate(mesh.mesh_dim_names):
        if name != "pp":
            whole = {key: value.chunk(mesh.size(axis))[mesh.get_local_rank(axis)] for key, value in whole.items()}
    return whole


def forced_schedule(zero_bubble):
    """While this is entered, pipelines are planned with a zero-bubble schedule or without one, whatever it costs."""

    def choose(fitter, step, target):
        return fitter._fit_cut(tuple(step.starts), target, True) if zero_bubble and fitter._options.whole_step else step

    return mock.patch.object(PipelineFitter, "with_zero_bubble", choose)


def train_both(mesh, parallel, twin, batches, tolerance=2e-5):
    __tracebackhide__ = True
    for whole in batches:
        ours, theirs = parallel.forward_backward(**own_rows(mesh, whole)), twin(**whole)
        theirs = getattr(theirs, "loss", theirs)
        theirs.backward()
        assert not ours.requires_grad
        close(ours, theirs.detach(), tolerance)
        step_both(parallel, twin, tolerance)
