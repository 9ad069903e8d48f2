"""The Python around a planned model does what it does around the model itself."""

import pytest

from support.random_state import random_script
from support.state import assert_as_plain, roomy, tight
from support.state_scripts import SCRIPTS

pytestmark = pytest.mark.filterwarnings("ignore:.* keeps being")


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts(name):
    def plan(model, *args, **options):
        return (roomy if "budget" in options else tight)(model, *args, **options)

    assert_as_plain(SCRIPTS[name], plan)


@pytest.mark.parametrize("seed", range(20))
def test_random_state(seed):
    assert_as_plain(random_script(seed), roomy)
