"""The handlers of torch functions on a `ShardedTensor`. Importing this package registers them."""

from autoshard.params.ops import attributes, elementwise, gathered, reductions
from autoshard.params.sharded_tensor import RULES

RULES.extend([attributes.rule, elementwise.rule, reductions.rule, gathered.rule])
