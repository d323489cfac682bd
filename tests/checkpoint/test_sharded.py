"""A checkpoint's pieces: they are cut to any layout, and must make up each tensor."""

import pytest
import torch
from own_loop import on_ranks

from trimtab.checkpoint import sharded
from trimtab.checkpoint.manifest import Manifest
from trimtab.device.collectives import Group
from trimtab.errors import TrimtabError
from trimtab.region import Region

WHOLE = torch.arange(120.0).view(4, 5, 6)


def on_two_ranks(folder, part_of):
    """What each rank's save raises."""

    def work(rank):
        ranks = Group(rank, 2)
        try:
            sharded.save(folder, {"w": part_of(rank)}, {}, ranks)
        except TrimtabError as error:
            return ranks.all_gather_objects(str(error))

    return on_ranks(2, work)


def rows(start, stop, values=WHOLE):
    return sharded.Part(values[start:stop], WHOLE.shape, Region((range(start, stop),)))


def test_pieces_are_cut_along_every_dimension(tmp_path):
    assert on_two_ranks(tmp_path / "saved", lambda rank: rows(2 * rank, 2 * rank + 2)) is None
    region = Region((range(1, 3),), within=Region((range(0, 1), range(3, 5)), range(2, 5)))
    part = sharded.Part(torch.empty(2, 3, 3), WHOLE.shape, region)
    sharded.load(tmp_path / "saved", Manifest.verified(tmp_path / "saved"), {"w": part})
    assert torch.equal(part.local, WHOLE[1:3, [0, 3, 4], 2:5])


def test_every_rank_hears_of_one_ranks_fault_and_nothing_stays(tmp_path):
    told = on_two_ranks(tmp_path / "saved", lambda rank: rows(2, 4, WHOLE / 0) if rank else rows(0, 2))
    assert len(told) == 2 and all("w is no longer finite" in each for each in told)
    assert not any(tmp_path.iterdir())


def test_pieces_that_leave_a_gap_are_no_checkpoint(tmp_path):
    with pytest.raises(TrimtabError, match="validate"):
        on_two_ranks(tmp_path / "saved", lambda rank: rows(3 * rank, 3 * rank + 1))
    assert not (tmp_path / "saved").exists()
