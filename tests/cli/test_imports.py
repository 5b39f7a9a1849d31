import subprocess
import sys

SCRIPT = """
import sys
sys.modules["triton"] = None
import narrowgauge.cli
from narrowgauge.suite import catalog
print(sum(callable(catalog.problem(number).solution) for number in catalog.own_files()))
print({"transformers", "matplotlib"} & set(sys.modules))
"""


def test_commands_and_solutions_load_without_triton_or_the_training_imports():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["87", "set()"], done.stderr
