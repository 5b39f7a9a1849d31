"""The files that the benchmarks write, beside a stored sample of each."""

import json
from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"
# Their keys follow the machine and the shape.
_OPEN_ENDED = ("versions", "errors")


def assert_reads_like_its_sample(document):
    """What read the sample of its format and version finds every field, with the same type."""
    name = document["format"].removeprefix("narrowgauge.").replace(".", "-")
    sample = json.loads((STORED / f"{name}-{document['version']}.json").read_text())
    assert _fields(sample) - _fields(document) == set()


def _fields(value, path=""):
    if isinstance(value, dict):
        inner = {"*" if path.endswith(_OPEN_ENDED) else key: each for key, each in value.items()}
        return {field for key, each in inner.items() for field in _fields(each, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for each in value for field in _fields(each, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}
