import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from detection.geometry import area, assert_near, corners, rotated, rotated_area, shared_area
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("function", [torch_npu.npu_iou, torch_npu.npu_ptiou])
def test_iou(function, mode):
    def expected(box, truth):
        shared = shared_area(box, truth)
        return shared / (area(truth, 0.01) + (0 if mode else area(box, 0.01) - shared))

    boxes, truths = corners(7), corners(5)
    rows = [[expected(a, b) for a in boxes.half().tolist()] for b in truths.half().tolist()]
    assert_near(function(boxes.npu(), truths.npu(), mode), rows, 5e-4)


def test_the_950():
    code = """
        import pytest
        boxes = torch.tensor([[0, 0, 10, 10], [10, 10, 20, 20.0]]).npu()
        corner = 1e-4 / (2 * 10.01**2 - 1e-4)
        assert torch_npu.npu_iou(boxes, boxes)[0].tolist() == pytest.approx([1, corner], rel=1e-3)
        with pytest.raises(RuntimeError, match="multiple of 1024"):
            torch_npu.npu_ciou(boxes.T, boxes.T, True, False)
        boxes = torch.ones(4, 1024).npu().requires_grad_()
        with pytest.raises(RuntimeError, match="missing-operator"):
            torch_npu.npu_ciou(boxes, boxes, True, False).sum().backward()
    """
    run_python(code, ANYNPU_CHIP="950")


def similarity(kind, a, b, over_truth):
    """Of corners along the first axis, by the papers."""
    shared = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).relu().prod(0)
    hull = a[2:].maximum(b[2:]) - a[:2].minimum(b[:2])
    ours, theirs = a[2:] - a[:2], b[2:] - b[:2]
    union = ours.prod(0) + theirs.prod(0) - shared
    iou = shared / (theirs.prod(0) if over_truth else union)
    if kind == "giou":
        return iou - 1 + union / hull.prod(0)
    diou = iou - (a[:2] + ours / 2 - b[:2] - theirs / 2).square().sum(0) / hull.square().sum(0)
    v = (2 / math.pi * (torch.atan2(*ours) - torch.atan2(*theirs))) ** 2
    return diou if kind == "diou" else diou - v * (v / (1 - iou + v)).detach()


SIMILARITIES = {"giou": torch_npu.npu_giou, "diou": torch_npu.npu_diou, "ciou": torch_npu.npu_ciou}
FORMS = [(True, False, 0), (False, False, 1), (False, True, 0), (True, True, 1)]


@pytest.mark.parametrize(
    ("kind", "form"), [("giou", FORMS[0]), *((k, form) for k in ("diou", "ciou") for form in FORMS)]
)
def test_similarities_and_their_gradients(kind, form):
    centred, crossed, mode = form
    sets = corners(9, extent=9).T, corners(4 if crossed else 9, extent=9).T
    ours = [x.npu().requires_grad_() for x in sets]
    exact = [x.double().requires_grad_() for x in sets]
    a, b = (torch.cat([x[:2] - x[2:] / 2, x[:2] + x[2:] / 2]) if centred else x for x in exact)
    expected = similarity(kind, a[:, None], b[..., None] if crossed else b[:, None], mode)
    expected = expected.T if kind == "giou" else expected
    y, grad = SIMILARITIES[kind](*ours, *form), torch.randn(expected.shape)
    assert_near(y, expected)
    wanted = torch.autograd.grad(expected, exact, grad.double())
    for actual, reference in zip(torch.autograd.grad(y, ours, grad.npu()), wanted, strict=True):
        assert_near(actual, reference)


def test_a_box_that_equals_its_truth_scores_one_and_stays_put():
    boxes, ones = corners(3).T.npu(), torch.ones(1, 3).npu()
    for function in SIMILARITIES.values():
        assert_near(function(boxes, boxes, True, False).flatten(), [1] * 3)
    grads = (
        *torch_npu.npu_giou_backward(ones, boxes, boxes, True),
        *torch_npu.npu_diou_backward(ones, boxes, boxes, True),
        *torch_npu.npu_ciou_backward(ones, boxes, boxes, None, True, False),
    )
    assert_near(torch.stack(grads), torch.zeros(6, 4, 3))


def test_giou_takes_only_centred_pairs():
    with pytest.raises(RuntimeError, match="only support trans==True"):
        torch_npu.npu_giou(*torch.ones(2, 4, 3).npu())


@pytest.mark.parametrize("as_corners", [False, True])
def test_rotated_boxes(as_corners):
    boxes, queries = rotated(2, 6, extent=9), rotated(2, 4, extent=9)
    shared = torch.tensor(
        [
            [[rotated_area(a, b) for b in columns] for a in rows]
            for rows, columns in zip(boxes.tolist(), queries.tolist(), strict=True)
        ]
    )
    own, theirs = boxes[..., 2:4].prod(2)[:, :, None], queries[..., 2:4].prod(2)[:, None]
    for x in (boxes, queries) if as_corners else ():
        x[..., :2] -= x[..., 2:4] / 2
        x[..., 2:4] += x[..., :2]
    given = boxes.npu(), queries.npu(), as_corners
    assert_near(torch_npu.npu_rotated_overlaps(*given), shared)
    assert_near(torch_npu.npu_rotated_iou(*given), shared / (own + theirs - shared))


PLACE, SIDE = st.integers(0, 3), st.integers(1, 4)
ON_A_GRID = st.tuples(PLACE, PLACE, SIDE, SIDE, st.sampled_from(range(-180, 181, 45)))


@given(ON_A_GRID, ON_A_GRID)
def test_rotated_boxes_that_share_edges_and_corners(a, b):
    both = torch.tensor([[a, b]]).float().npu()
    shared = rotated_area(a, b)
    expected = [[[a[2] * a[3], shared], [shared, b[2] * b[3]]]]
    assert_near(torch_npu.npu_rotated_overlaps(both, both), expected)
