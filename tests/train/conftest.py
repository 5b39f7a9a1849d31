import random

import pytest


@pytest.fixture
def text_file(tmp_path):
    words = ["narrow", "gauge", "expert", "token", "scale", "block", "router", "kernel"]
    file = tmp_path / "text.txt"
    file.write_text(" ".join(random.Random(0).choices(words, k=1000)))
    return file
