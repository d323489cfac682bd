"""What the layers that work on a part of the rows or of the width have in common."""

from torch import Tensor

from trimtab.device.collectives import Group
from trimtab.lora.linear import Linear


def taken(rows: Tensor, places: Tensor, group: Group) -> Tensor:
    """This rank's equal share of the group's rows at `places`, from its own `rows`.

    They may all lie on one rank. The others add zeros, since some chips' tensor groups have no all-to-all.
    """
    if group.size == 1:
        return rows.index_select(0, places)
    elsewhere = places // len(rows) != group.rank
    return group.reduce_scatter(rows.index_select(0, places % len(rows)).masked_fill_(elsewhere[:, None], 0))


def placed(part: Tensor, places: Tensor, like: Tensor, group: Group) -> Tensor:
    """The way back from `taken`, with zeros in the rows that nothing reads."""
    if group.size == 1:
        return part.new_zeros(like.shape).index_put_((places,), part)
    count, width = like.shape
    own = (places % count).masked_fill_(places // count != group.rank, count)  # a spare row takes the others
    return part.new_zeros((count + 1, width)).index_put_((own,), group.all_gather(part))[:count]


def summed(term: Tensor, linear: Linear, group: Group) -> Tensor:
    """Finish a row-parallel layer. Its bias comes after the sum, so that it is added once."""
    output = group.reduce_scatter(term)
    return output if linear.bias is None else output + linear.bias.to(output.dtype)


def shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)
