"""`AutoshardStrategy`, for Lightning's Trainer."""

from __future__ import annotations

from lightning.pytorch.strategies import DDPStrategy

from autoshard.integrations.lightning_strategy import StrategyMixin

__all__ = ["AutoshardStrategy"]


class AutoshardStrategy(StrategyMixin, DDPStrategy):
    """A Lightning strategy that parallelizes the module in place of DDP.

    It takes `auto_parallelize`'s options and `mesh`, beside DDPStrategy's own, such as `timeout`.
    """
