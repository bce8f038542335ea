"""Stored evaluations name their metric by this module."""

from maskline.modules.evaluation.tfma.metric import PooledScores

__all__ = ["PooledScores"]
