import gc

import pytest

from trimtab.starting import starting


@pytest.mark.parametrize("collects", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_collector_rests_during_the_imports_and_is_left_as_it_was(collects, frozen):
    (gc.enable if collects else gc.disable)()
    (gc.freeze if frozen else gc.unfreeze)()
    try:
        with pytest.raises(ImportError), starting():
            assert not gc.isenabled()
            raise ImportError
        assert (gc.isenabled(), bool(gc.get_freeze_count())) == (collects, frozen)
    finally:
        gc.unfreeze()
        gc.enable()
