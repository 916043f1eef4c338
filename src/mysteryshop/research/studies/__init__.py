"""The experiments of the mystery shopping paper, on any pool."""

from typing import Literal

StudyName = Literal["design-space", "significance", "pool-size", "adaptive", "transfer", "mixed", "inversion", "health"]
