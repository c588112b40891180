"""Plain float64 references, on lists of numbers."""

import math

import numpy as np
import torch


def corners(*shape, extent=20):
    """Boxes as x1, y1, x2, y2."""
    low = torch.rand(*shape, 2) * extent
    return torch.cat([low, low + 1 + torch.rand(*shape, 2) * 10], -1)


def rotated(*shape, extent=20):
    return torch.rand(*shape, 5) * torch.tensor([extent, extent, 12, 12, 360]) + torch.tensor(
        [0, 0, 1, 1, -180]
    )


def assert_near(actual, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=tolerance, atol=tolerance
    )


def shared_area(a, b, margin=0):
    sides = (min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + margin for k in (0, 1))
    return math.prod(max(side, 0) for side in sides)


def area(box, margin=0):
    return (box[2] - box[0] + margin) * (box[3] - box[1] + margin)


def iou(a, b):
    return shared_area(a, b) / (area(a) + area(b) - shared_area(a, b))


def rotated_area(a, b):
    """The hull of the points where two of the eight edges' lines meet within both boxes."""
    normals, bounds = [], []
    for x, y, width, height, degrees in (a, b):
        for quarter, side in enumerate([width, height] * 2):
            angle = math.radians(degrees + 90 * quarter)
            normals.append([math.cos(angle), math.sin(angle)])
            bounds.append(np.dot(normals[-1], [x, y]) + side / 2)
    normals, bounds = np.array(normals), np.array(bounds)
    pairs = np.transpose(np.triu_indices(8, 1))
    pairs = pairs[abs(np.linalg.det(normals[pairs])) > 1e-9]
    points = np.linalg.solve(normals[pairs], bounds[pairs][..., None])[..., 0]
    inside = points[(points @ normals.T <= bounds + 1e-9).all(1)]
    if len(inside) < 3:
        return 0.0
    x, y = (inside - inside.mean(0)).T
    order = np.arctan2(y, x).argsort()
    x, y = x[order], y[order]
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def rotated_iou(a, b):
    shared = rotated_area(a, b)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def greedy(boxes, scores, most_overlap, least_score=-math.inf, overlap=iou):
    kept = []
    for i in sorted(range(len(scores)), key=lambda i: -scores[i]):
        if scores[i] > least_score and all(
            overlap(boxes[i], boxes[j]) <= most_overlap for j in kept
        ):
            kept.append(i)
    return kept


def detections(boxes, scores, least_score, most_overlap, per_class, total):
    """For boxes [n, 1 or classes, 4]: rows of a box, its score and its class; and their number."""
    found = []
    for label, column in enumerate(scores.T.tolist()):
        own = boxes[:, label % boxes.shape[1]].tolist()
        kept = greedy(own, column, most_overlap, least_score)[:per_class]
        found += [[*own[i], column[i], label] for i in kept]
    found = sorted(found, key=lambda row: -row[4])[:total]
    return found + [[0] * 6] * (total - len(found)), len(found)


def roi_align(x, rois, scale, bins, samples, end_mode):
    def weights(low, high, count, pixels):
        length = (high + (end_mode == 1) - low) * scale
        start, length = (
            (low * scale - 0.5, length) if end_mode > 1 else (low * scale, max(length, 1))
        )
        per_bin = samples or math.ceil(length / count)
        places = start + (torch.arange(count * per_bin).double() + 0.5) * length / (count * per_bin)
        tents = (1 - (places.clamp(0, pixels - 1)[:, None] - torch.arange(pixels)).abs()).relu()
        seen = (places >= -1) & (places <= pixels)
        return (tents * seen[:, None]).view(count, per_bin, pixels).mean(1)

    return torch.stack(
        [
            weights(y1, y2, bins[0], x.shape[2])
            @ x[int(image)]
            @ weights(x1, x2, bins[1], x.shape[3]).T
            for image, x1, y1, x2, y2 in rois.tolist()
        ]
    )


def ps_roi_pool(x, rois, scale, group):
    def span(low, high, index):
        start = round(low) * scale
        length = max(round(high + 1) * scale - start, 0.1)
        ends = (
            math.floor(start + index * length / group),
            math.ceil(start + (index + 1) * length / group),
        )
        return slice(*(max(end, 0) for end in ends))

    means = []
    for image, x1, y1, x2, y2 in rois.mT.flatten(0, 1).tolist():
        for channel, plane in enumerate(x[int(image)]):
            pixels = plane[span(y1, y2, channel // group % group), span(x1, x2, channel % group)]
            means.append(pixels.sum() / max(pixels.numel(), 1))
    return torch.stack(means).view(-1, x.shape[1] // group**2, group, group)
