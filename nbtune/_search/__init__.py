"""Strategies, which choose the configs to measure when there are too many to race them all."""

from .driver import SearchResult, search, strategy_class
from .strategy import History, Strategy

__all__ = ["History", "SearchResult", "Strategy", "search", "strategy_class"]
