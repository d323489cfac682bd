import gc

import pytest

from trimtab.starting import starting


@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_rests_during_the_imports_and_is_left_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(ImportError), starting():
            assert not gc.isenabled()
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count()) == (collects, 0)
    finally:
        gc.enable()
