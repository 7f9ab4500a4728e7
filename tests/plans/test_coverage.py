"""A Plan holds every element of every tensor that it takes, and the check of that can fail."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuron_loader.backends import make_plan
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.types import SourceTensor, row_major
from neuron_loader.options.settings import Settings
from neuron_loader.plans.matrix import (
    Block,
    Matrix,
    PlanError,
    copied,
    cut_columns,
    cut_rows,
    first_rank_only,
    fuse,
    fuse_transposed,
)
from neuron_loader.plans.modules import Reader
from neuron_loader.plans.outputs import Output, Plan, require_valid
from tests.support.checkpoints import CONFIG, save, weights


def tensor(*shape):
    return SourceTensor("w", None, 0, "BF16", shape, row_major(shape))


def plan_of(source, splits, tp):
    outputs = (Output("f", f"{n}*{{rank}}", "BF16", (s.height, s.width), s, range(tp)) for n, s in enumerate(splits))
    return Plan(tuple(outputs), {}, taken=(source,))


@st.composite
def cuts(draw, matrix, tp):
    """Some rows and columns of `matrix`, cut in any of the ways that a back end can, and perhaps cut short."""
    for _ in range(2):
        some = st.lists(st.none() | st.integers(0, matrix.height - 1), min_size=1, max_size=6)
        matrix = matrix.pick(draw(st.just(range(matrix.height)) | some), 1).T
    matrix = matrix.padded(draw(st.integers(max(1, matrix.height - 1), matrix.height + 2)))
    ways = cut_rows(matrix, tp), cut_columns(matrix, tp), copied(matrix), first_rank_only(matrix)
    split = draw(st.sampled_from(ways))
    return draw(st.sampled_from([split, split.T, fuse([split, split])]))


@given(st.integers(1, 4), st.integers(1, 3), st.data())
def test_fusing_and_transposing_in_one_step_is_the_same_as_in_three(tp, count, data):
    group = data.draw(st.lists(cuts(Matrix.of(tensor(4, 5)), tp), min_size=1, max_size=3))
    groups = [data.draw(st.permutations(group)) for _ in range(count)]
    assert fuse_transposed(groups) == fuse([fuse(each).T for each in groups])


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4), st.data())
def test_the_check_agrees_with_marking_each_element_that_a_rank_gets(height, width, tp, data):
    source = tensor(height, width)
    splits = data.draw(st.lists(cuts(Matrix.of(source), tp), min_size=1, max_size=3))
    seen = np.zeros(source.shape, bool)
    for block in (block for split in splits for rank in range(tp) for block in split.blocks(rank)):
        seen[np.ix_(block.rows, block.columns)] = True
    if seen.all():
        require_valid(plan_of(source, splits, tp), tp)
    else:
        with pytest.raises(PlanError, match=f"leaves out {np.count_nonzero(~seen)} of"):
            require_valid(plan_of(source, splits, tp), tp)


def test_reading_past_the_end_is_an_error():
    source = tensor(4, 2)
    with pytest.raises(PlanError, match="rows 4 to 6 of a matrix that has 4"):
        Matrix.of(source).pick([2], 2)
    too_tall = Matrix(6, 2, (Block(source, range(6), range(2)),))
    with pytest.raises(PlanError, match="past the end of tensor w"):
        require_valid(plan_of(source, [copied(too_tall)], 1), 1)


def test_a_name_is_written_once():
    plan = plan_of(tensor(2, 2), [copied(Matrix.of(tensor(2, 2)))], 2)
    twice = replace(plan, outputs=(*plan.outputs, replace(plan.outputs[0], key="0*0")))
    with pytest.raises(PlanError, match=r"writes 0\*0 to f 2 times"):
        require_valid(twice, 2)


@pytest.mark.parametrize("layout", ["tnx", "nxdi"])
def test_a_back_end_that_forgets_a_module_is_stopped(layout, tmp_path, monkeypatch):
    take_layer = Reader.layer

    def with_one_more(reader, index):
        reader.norm("layers.0.extra")
        return take_layer(reader, index)

    monkeypatch.setattr(Reader, "layer", with_one_more)
    config = {**CONFIG, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    tensors = weights(config) | {"model.layers.0.extra.weight": weights(config)["model.norm.weight"]}
    with pytest.raises(PlanError, match=r"32 of the 32 elements of tensor model\.layers\.0\.extra"):
        make_plan(open_checkpoint(save(tmp_path, config, tensors)), Settings(layout, 1, "bf16"))
