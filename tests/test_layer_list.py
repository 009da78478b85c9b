"""The benchmarks' lists of layers."""

import pytest
from processes import ROOT


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from layer_list import read_layers

    def run(columns, cells):
        (tmp_path / "layers.csv").write_text(f"n,c,k,input,filter,{columns}\n1,8,8,16x16,3x3,{cells}\n")
        return read_layers(tmp_path / "layers.csv")

    return run


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("strides", "2", "unknown column 'strides': valid are .*stride"),
        ("dil", "2x2", "unknown column 'dil'"),
        ("modle", "resnet", "unknown column 'modle'"),
        (",stride", "3,2", "line 2: unknown column ''"),
        ("stride,Stride", "1,2", "repeats the columns stride"),
    ],
)
def test_no_setting_is_ignored(read, columns, cells, cause):
    with pytest.raises(ValueError, match=cause):
        read(columns, cells)


def test_remarks_are_passed_over_with_a_warning(read):
    with pytest.warns(UserWarning, match="'note'") as caught:
        (layer,) = read("Stride,note,,", "2,the slow one,,")
    assert (layer.geometry.stride, len(caught)) == ((2, 2), 1)
