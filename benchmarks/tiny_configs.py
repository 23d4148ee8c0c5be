"""Shrinks any Transformers config by its fields' names, and makes random batches for the model."""

import contextlib
import copy
import functools
import math

import torch
import transformers as hf

from autoshard.cli.examples import candidates

VOCABULARY, LAYERS, IMAGE_TOKEN, MOST_PARAMETERS = 128, 2, 120, 6_000_000
DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth num_encoder_layers"
BY_NAME = {
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        out_hidden_size projection_dim hidden_size_per_layer_input attention_hidden_size lru_width""",
    64: """intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner ffn_hidden_size dff
        intermediate_size_mlp dense_intermediate_size mlp_dim dim_feedforward max_target_positions""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        q_lora_rank kv_lora_rank mamba_d_head mamba_head_dim max_source_positions num_conv_pos_embeddings""",
    8: """head_dim d_kv d_head v_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state
        ssm_state_size linear_key_head_dim linear_value_head_dim sliding_window chunk_size mamba_chunk_size
        num_queries kv_channels""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads linear_num_key_heads linear_num_value_heads num_conv_pos_embedding_groups""",
    2: f"{DEPTHS} num_decoder_layers num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in BY_NAME.items() for name in names.split()}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrunk(fields):
    """A config's dict with small sizes, and without randomness."""
    layers = next((fields[name] for name in DEPTHS.split() if type(fields.get(name)) is int), 0)
    small = {"decoder_start_token_id": 1} if fields.get("is_encoder_decoder") else {}
    for key, value in fields.items():
        if isinstance(value, dict):
            value = shrunk(value) if key.endswith(("config", "coder")) else value
        elif any(word in key for word in ("drop", "jitter", "noise")) and type(value) is float:
            value = 0.0
        elif key in TOKENS and (value is not None or key in ("pad_token_id", "decoder_start_token_id")):
            value = TOKENS[key]
        elif type(value) is int and key.endswith(("token_id", "token_index")):
            value = IMAGE_TOKEN if key.startswith("image_token") else IMAGE_TOKEN + 1 + value % 6
        elif type(value) is int and key in SIZES:
            value = min(value, SIZES[key])
        elif value is None and key in ("head_dim", "num_key_value_heads"):
            value = SIZES[key]
        elif isinstance(value, list | tuple) and key == "num_heads":
            value = [2] * len(value)
        elif key == "mrope_section":
            value = [2, 1, 1]
        elif key == "image_size" and type(value) is int:
            value = 4 * fields["patch_size"] if type(fields.get("patch_size")) is int and "depths" not in fields else 64
        elif key in ("use_cache", "apply_spec_augment"):
            value = False
        elif isinstance(value, list | tuple) and key == "depths":
            value = [1] * len(value)
        elif isinstance(value, list | tuple) and key in ("hidden_sizes", "conv_dim"):
            value = [max(size // 8, 8) for size in value]
        elif isinstance(value, list | tuple) and len(value) == layers > LAYERS:
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        small[key] = value
    return small


def tiny_model(kind):
    config = kind.config_class.from_dict(shrunk(kind.config_class().to_dict()))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return kind(config).float().train()


def batch_makers(model):
    """Functions from a number of rows and a length to keywords, the fullest first. Not all need work."""
    return [functools.partial(_batch, model, index) for index, _ in enumerate(candidates(model, 2, 8, True))]


def _batch(model, index, rows, length):
    zeros = list(candidates(model, rows, length, True))[index]
    batch, name = {}, type(model).__name__
    for key, tensor in zeros.items():
        if key == "input_values" and tensor.ndim == 2:
            tensor = tensor[:, : 1000 * length]
        elif name.endswith("ObjectDetection") and tensor.shape[-1] > 128:
            tensor = tensor[..., :128, :128]
        is_class = key == "labels" and tensor.ndim != 2
        if tensor.is_floating_point():
            batch[key] = torch.randn(tensor.shape)
        else:
            batch[key] = torch.randint(0 if is_class else 3, 2 if is_class else 30, tensor.shape)
    if "attention_mask" in batch:
        batch["attention_mask"] = torch.ones_like(batch["attention_mask"])
        batch["attention_mask"][0, -2:] = 0
    if name.endswith("ObjectDetection"):
        boxes = 0.2 + 0.3 * torch.rand(len(batch["pixel_values"]), 2, 4)
        batch["labels"] = [{"class_labels": torch.tensor([0, 1]), "boxes": each} for each in boxes]
    elif "pixel_values" in batch and "attention_mask" in batch:
        _add_image_tokens(model, batch)
    return batch


@torch.no_grad()
def _add_image_tokens(model, batch):
    rows = len(batch["input_ids"])
    with contextlib.suppress(Exception):  # a model without that method may need no such tokens
        features = copy.deepcopy(model).get_image_features(batch["pixel_values"]).pooler_output
        count = sum(math.prod(part.shape[:-1]) for part in features) // rows
        for key, value in (("input_ids", IMAGE_TOKEN), ("attention_mask", 1), ("labels", -100)):
            batch[key] = torch.cat([torch.full((rows, count), value), batch[key]], 1)


def architectures():
    """One class for each model type in the auto mappings whose models compute a loss."""
    heads = """IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM IMAGE_CLASSIFICATION
        OBJECT_DETECTION SEMANTIC_SEGMENTATION CTC AUDIO_CLASSIFICATION"""
    found = {}
    for head in heads.split():
        for kind, names in getattr(hf.models.auto.modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").items():
            found.setdefault(kind, names if isinstance(names, str) else names[0])
    return sorted(set(found.values()))
