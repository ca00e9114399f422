"""A drop-in replacement for `torch.utils.data.DataLoader`."""

from ._collate import empty
from ._install import install, report, stats, uninstall
from ._loader import DataLoader

__all__ = ["DataLoader", "empty", "install", "report", "stats", "uninstall"]

DataLoader.__module__ = __name__
