"""Each op's properties fail when the reference itself is wrong, so none only compares it with itself."""

import pytest
from wrong_ops import CASES, MUTANTS

from refimpl import testing
from refimpl.backend import Ops


def test_every_op_has_a_mutant():
    assert set(MUTANTS) == set(testing.OPS)


@pytest.mark.parametrize(("op", "plant"), CASES.values(), ids=CASES)
def test_a_wrong_reference_is_caught(op, plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=f"{op} in float32 fails"):
        testing.check_backend(Ops(), op)
