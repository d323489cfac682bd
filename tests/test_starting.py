import subprocess
import sys

import pytest

SCRIPT = """
import gc
from trimtab.starting import starting

{before}
was = gc.isenabled(), bool(gc.get_freeze_count())
try:
    with starting():
        assert not gc.isenabled()
        import missing
except ImportError:
    assert (gc.isenabled(), bool(gc.get_freeze_count())) == was
"""


@pytest.mark.parametrize("before", ["", "gc.disable()", "gc.freeze()"])
def test_the_collector_rests_during_the_imports_and_is_left_as_it_was(before):
    subprocess.run([sys.executable, "-c", SCRIPT.format(before=before)], check=True, timeout=60)
