"""The few ops of our own that graphs call. Importing the package registers them under `torch.ops.autoshard`."""

from autoshard.kernels import attention as attention
from autoshard.kernels import context_parallel as context_parallel
from autoshard.kernels import ctc as ctc
from autoshard.kernels import dropout as dropout
from autoshard.kernels import experts as experts
from autoshard.kernels import logits as logits
from autoshard.kernels import loop as loop
from autoshard.kernels import mask_spans as mask_spans
from autoshard.kernels import mixture as mixture
from autoshard.kernels import quantised as quantised
from autoshard.kernels import seeded as seeded
from autoshard.kernels import tiled_attention as tiled_attention
