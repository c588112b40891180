import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from detection.geometry import assert_near, corners, detections, greedy, rotated, rotated_iou

pytestmark = pytest.mark.filterwarnings("ignore")


@given(st.integers(0, 200), st.integers(0, 100), st.sampled_from([0, 0.2, 0.6]), st.booleans())
def test_nms_v4(count, most, overlap, flipped):
    torch.manual_seed(count)
    boxes, scores = corners(count, extent=40), torch.randint(16, (count,)) / 16
    kept = greedy(boxes.tolist(), scores.tolist(), overlap, 0.25)[:most]
    thresholds = torch.tensor([overlap, 0.25]).npu()
    boxes = boxes.roll(2 * flipped, 1)
    indices, number = torch_npu.npu_nms_v4(boxes.npu(), scores.npu(), most, *thresholds)
    assert (indices.tolist(), number.item()) == (kept + [0] * (most - len(kept)), len(kept))


@pytest.mark.parametrize("columns", [5, 8])
def test_nms_with_mask(columns):
    rows = torch.cat([corners(150), torch.rand(150, columns - 4).sort(0, descending=True)[0]], 1)
    kept = greedy(rows.tolist(), range(150, 0, -1), 0.3)
    boxes, indices, mask = torch_npu.npu_nms_with_mask(rows.npu(), 0.3)
    assert torch.equal(boxes.cpu(), rows[:, :5])
    assert indices[mask.bool()].tolist() == kept


def test_nms_with_mask_refuses_unsorted_rows():
    rows = torch.cat([corners(4), torch.tensor([[0.9], [0.9], [0.2], [0.3]])], 1)
    with pytest.raises(RuntimeError, match="descending score, but row 3 of 4"):
        torch_npu.npu_nms_with_mask(rows.npu(), 0.3)[2].cpu()


@pytest.mark.parametrize(("mode", "most"), [(0, -1), (1, 5)])
def test_nms_rotated(mode, most):
    boxes, scores = rotated(70), torch.rand(70)
    kept = greedy(boxes.tolist(), scores.tolist(), 0.1, 0.05, rotated_iou)[
        : None if most < 0 else most
    ]
    if mode == 1:
        centre, reach = boxes[:, :2], boxes[:, 2:4] / 2
        boxes = torch.cat([centre - reach, centre + reach, -boxes[:, 4:]], 1)
    indices, number = torch_npu.npu_nms_rotated(boxes.npu(), scores.npu(), 0.1, 0.05, most, mode)
    assert (indices.tolist(), number.tolist()) == (kept, [len(kept)])


@pytest.mark.parametrize(("shared", "per_class", "total"), [(True, 4, 9), (False, 50, 300)])
def test_batch_nms(shared, per_class, total):
    boxes, scores = corners(2, 80, 1 if shared else 3), torch.rand(2, 80, 3)
    options = 0.2, 0.3, per_class, total
    found, best, classes, counts = torch_npu.npu_batch_nms(boxes.npu(), scores.npu(), *options)
    rows, numbers = zip(*(detections(boxes[i], scores[i], *options) for i in (0, 1)), strict=True)
    assert_near(torch.cat([found, best[..., None], classes[..., None]], 2), rows, 0)
    assert counts.tolist() == list(numbers)


def test_suppression_in_a_graph_follows_new_boxes():
    boxes, scores, graph = corners(90).npu(), torch.rand(90).npu(), torch.npu.NPUGraph()
    thresholds = torch.tensor([0.3, 0.0]).npu()
    torch_npu.npu_nms_v4(boxes, scores, 90, *thresholds)
    with torch.npu.graph(graph):
        indices, number = torch_npu.npu_nms_v4(boxes, scores, 90, *thresholds)
    boxes.copy_(corners(90))
    graph.replay()
    assert indices[:number].tolist() == greedy(boxes.tolist(), scores.tolist(), 0.3, 0)
