"""Multi-GPU kernel problems, each with a reference and a solution. `narrowgauge suite` judges others."""

from narrowgauge.suite.catalog import Problem, problem
from narrowgauge.suite.contract import Draw, Rules

__all__ = ["Draw", "Problem", "Rules", "problem"]
