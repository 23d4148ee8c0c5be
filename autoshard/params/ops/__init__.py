"""The handlers of torch functions on a `ShardedTensor`. Importing this package registers them."""

from autoshard._torch.overrides import dispatch_all_collectives
from autoshard.params.ops import attributes, elementwise, gathered, reductions
from autoshard.params.sharded_tensor import RULES, ShardedTensor

RULES.extend([attributes.rule, elementwise.rule, reductions.rule, gathered.rule])
dispatch_all_collectives(ShardedTensor, gathered.refuse_shard_in_collective)
