import pytest

from support.compare import assert_near
from support.ranks import worlds
from support.suite import call, recorded


@worlds(distributed=(2,))
@pytest.mark.parametrize("which", ["reference", "solution"])
@pytest.mark.parametrize("name", ["1_allreduce"])
def test_they_match_the_recorded_outputs(world, name, which):
    arguments, outputs = recorded(name)
    results = world.run(call, arguments, number=int(name.partition("_")[0]), which=which)
    for got, (want,) in zip(results, outputs, strict=True):
        assert_near(got, want, 0.01)
