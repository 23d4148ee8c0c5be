"""The built-in rules, one module for each family of ops."""

from autoshard.rules.table import attention as attention
from autoshard.rules.table import convolutions as convolutions
from autoshard.rules.table import experts as experts
from autoshard.rules.table import factories as factories
from autoshard.rules.table import ignored as ignored
from autoshard.rules.table import indexing as indexing
from autoshard.rules.table import logits as logits
from autoshard.rules.table import loops as loops
from autoshard.rules.table import mixture as mixture
from autoshard.rules.table import norms as norms
from autoshard.rules.table import pointwise as pointwise
from autoshard.rules.table import products as products
from autoshard.rules.table import quantised as quantised
from autoshard.rules.table import reductions as reductions
from autoshard.rules.table import slices as slices
from autoshard.rules.table import views as views
