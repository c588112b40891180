import math

import pytest
import torch

import torch_npu
from detection.geometry import assert_near, corners

pytestmark = pytest.mark.filterwarnings("ignore")

MEANS, STDS = [0.1, -0.2, 0.0, 0.3], [0.1, 0.5, 0.2, 2.0]


def offsets(anchors, truths, margin=0):
    """The shifts of the centres, and the ratios of the sides."""
    anchors, truths = anchors.double(), truths.double()
    own, theirs = (x[:, 2:4] - x[:, :2] + margin for x in (anchors, truths))
    return truths[:, :2] + theirs / 2 - anchors[:, :2] - own / 2, own, theirs / own


def test_bounding_boxes_there_and_back():
    anchors, truths = corners(9), corners(9)
    shift, size, ratio = offsets(anchors, truths, 1)
    deltas = (torch.cat([shift / size, ratio.log()], 1) - torch.tensor(MEANS)) / torch.tensor(STDS)
    assert_near(
        torch_npu.npu_bounding_box_encode(anchors.npu(), truths.npu(), *MEANS, *STDS), deltas, 2e-3
    )
    decoded = torch_npu.npu_bounding_box_decode(
        anchors.npu(), deltas.float().npu(), *MEANS, *STDS, (15, 20), 0.001
    )
    assert_near(decoded, truths.minimum(torch.tensor([19, 14, 19, 14])))


def test_a_decoded_side_grows_by_no_more_than_the_clip():
    anchor, deltas = torch.tensor([[[40, 40, 49, 49]], [[0, 0, 9, -9.0]]]).npu()
    box = torch_npu.npu_bounding_box_decode(anchor, deltas, *[0] * 4, *[1] * 4, (99, 99), 0.5)
    assert_near(box, [[35, 42.5, 54, 46.5]])


def test_yolo_boxes():
    anchors, truths, stride = corners(9), corners(9), torch.randint(4, 32, (9,), dtype=torch.int32)
    shift, _, ratio = offsets(anchors, truths)
    expected = torch.cat([(shift / stride[:, None] + 0.5).clamp(1e-6, 1 - 1e-6), ratio.log()], 1)
    assert_near(
        torch_npu.npu_yolo_boxes_encode(anchors.npu(), truths.npu(), stride.npu()), expected
    )


def test_rotated_boxes_there_and_back():
    anchors, truths = (
        torch.cat([corners(2, 7), torch.rand(2, 7, 1) * 160 - 80], 2).mT for _ in range(2)
    )
    shift, size, ratio = offsets(anchors, truths)
    turn = truths[:, 4:].double().deg2rad().tan() - anchors[:, 4:].double().deg2rad().tan()
    weight = torch.ones(5)
    deltas = torch_npu.npu_rotated_box_encode(anchors.npu(), truths.npu(), weight.npu())
    assert_near(deltas, torch.cat([shift / size, ratio.log(), turn], 1))
    assert_near(torch_npu.npu_rotated_box_decode(anchors.npu(), deltas, weight.npu()), truths)
    for function in (torch_npu.npu_rotated_box_encode, torch_npu.npu_rotated_box_decode):
        with pytest.raises(RuntimeError, match="weight is not supported"):
            function(anchors.npu(), deltas, 2 * weight.npu())


def test_anchor_response_flags():
    boxes, expected = corners(8, extent=30) - 6, torch.zeros(4, 6, 3, dtype=torch.uint8)
    for x1, y1, x2, y2 in boxes.tolist():
        row, column = math.floor((y1 + y2) / 2 / 5), math.floor((x1 + x2) / 2 / 4)
        expected[min(max(row, 0), 3), min(max(column, 0), 5)] = 1
    flags = torch_npu.npu_anchor_response_flags(boxes.npu(), [4, 6], [4, 5], 3)
    assert torch.equal(flags.cpu(), expected.flatten())


@pytest.mark.parametrize("takes_ties", [False, True])
@pytest.mark.parametrize("truths", [0, 4, 128])
def test_grid_assign_positive(truths, takes_ties):
    overlaps = torch.randint(8, (6, 20)) / 8 * torch.linspace(1, 0.25, 6)[:, None]
    flags, expected = torch.rand(20) < 0.8, -torch.ones(20)
    (best, best_truth), (truth_best, best_box) = overlaps.max(0), overlaps.max(1)
    given = expected, overlaps, flags.byte(), best, best_truth.int(), truth_best, best_box.int()
    y = torch_npu.npu_grid_assign_positive(*(x.npu() for x in given), truths, 0.6, 0.3, takes_ties)
    for box in flags.nonzero()[:, 0]:
        if best[box] > 0.6:
            expected[box] = best_truth[box] + 1
        for k in range(min(truths, 6)):
            is_best = overlaps[k, box] == truth_best[k] if takes_ties else best_box[k] == box
            if is_best and truth_best[k] > 0.3:
                expected[box] = k + 1
    assert torch.equal(y.cpu(), expected)


@pytest.mark.parametrize("seeds", [(0, 0), (7, -3)])
def test_a_random_choice_gives_each_true_element_once(seeds):
    x = torch.rand(3, 4, 5) < 0.5
    places, mask = torch_npu.npu_random_choice_with_mask(x.npu(), 70, *seeds)
    assert mask.tolist() == [i < x.sum() for i in range(70)]
    assert sorted(places[mask].tolist()) == x.nonzero().tolist() != places[mask].tolist()
    assert not places[~mask].any()
    again, _ = torch_npu.npu_random_choice_with_mask(x.npu(), 70, *seeds)
    assert torch.equal(places, again) == any(seeds)


def test_seeded_choices_are_even():
    x = torch.ones(8, dtype=torch.bool).npu()
    firsts = [torch_npu.npu_random_choice_with_mask(x, 1, seed)[0] for seed in range(1, 401)]
    counts = torch.cat(firsts).cpu().flatten().bincount(minlength=8)
    assert (counts - 50).square().sum() / 50 < 24.3  # Chi-squared, at 0.1%.


@pytest.mark.parametrize("together", [0, 1])
def test_normalize_batch(together):
    x, lengths = torch.randn(3, 4, 9) * 3 + 5, [2, 9, 5]
    expected = []
    for features, length in zip(x.double(), lengths, strict=True):
        deviation, mean = torch.std_mean(
            features[:, :length], None if together else 1, keepdim=True
        )
        expected.append((features - mean) / (deviation + 1e-5))
    y = torch_npu.npu_normalize_batch(x.npu(), torch.tensor(lengths).int().npu(), together)
    assert_near(y, torch.stack(expected))
