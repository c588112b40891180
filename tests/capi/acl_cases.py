"""Seeded random arguments for every operator.

Each method of Cases is named after an operator and returns its arguments in the C order. The sizes
are T tokens of width H, E experts, K experts per token and N = T * K slots.
"""

import numpy as np
from acl_device import DTYPES, FLOATS, Array, Output, acl_type

# (T, H, E, K): widths that vectorise and widths that do not, from one token to thousands.
SIZES = [
    (1, 1, 2, 1),
    (5, 7, 4, 2),
    (64, 256, 8, 2),
    (33, 1031, 16, 3),
    (17, 4104, 64, 8),
    (300, 36, 256, 40),
    (2500, 64, 32, 4),
    (4100, 9, 160, 6),
]


class Cases:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.T, self.H, self.E, self.K = SIZES[seed % len(SIZES)]
        self.N = self.T * self.K
        self.F = FLOATS[seed % len(FLOATS)]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def maybe(self, value):
        return self.pick(value, value, None)

    def floats(self, *shape, dtype=None):
        return Array.of(dtype or self.F, self.rng.standard_normal(shape, "f4"))

    def out(self, *shape, dtype=None, exact=True):
        return Output(dtype or self.F, shape, exact)

    def ints_out(self, *shape, exact=True):
        return Output("int32", shape, exact)

    def like(self, array, *shape, exact=True):
        """The output that is written only with an optional input."""
        return array and Output(array.dtype, shape, exact)

    def weights(self, columns):
        """In any float type, with some zeros."""
        values = self.rng.random((self.T, columns))
        return self.maybe(Array.of(self.pick(*FLOATS), np.where(values < 0.1, 0, values)))

    def chosen(self):
        """K distinct experts per token; expert 0 is popular."""
        scores = self.rng.random((self.T, self.E))
        scores[::2, 0] = 0
        return np.argsort(scores)[:, : self.K]

    def experts(self, dtype="int32"):
        return Array.of(dtype, self.chosen())

    def dropped(self, indices):
        """Mark a tenth of the indices as dropped."""
        return Array.of("int32", np.where(self.rng.random(indices.shape) < 0.1, -1, indices))

    def rows(self):
        """A row for each slot, and never the same one twice."""
        return self.dropped(self.rng.permutation(self.N))

    def window(self):
        """Return a range, or None, and the number of its rows."""
        start = self.between(0, self.N - 1)
        end = self.between(start + 1, self.N)
        return self.pick(([start, end], end - start), ([start, end], end - start), (None, self.N))

    def routing(self):
        """Return a map, whether to pad, and the number of permuted rows."""
        chosen = np.zeros((self.T, self.E))
        np.put_along_axis(chosen, self.chosen(), 1, axis=1)
        padded = self.pick(False, True)
        rows = self.E * self.capacity() if padded else self.N
        return Array.of(self.pick("bool", "int8"), chosen), padded, rows

    def capacity(self):
        return self.between(1, min(self.T, 2 * self.N // self.E + 1))

    def padded_tokens(self, rows):
        """For each expert, distinct tokens."""
        return np.argsort(self.rng.random((self.E, self.T)))[:, : rows // self.E].reshape(-1)

    def routed(self, padded, rows):
        return self.dropped(self.padded_tokens(rows)) if padded else self.rows()

    def expanded(self, padded):
        """Return the leading shape of the expanded rows, and a row for each slot."""
        shape = (self.E, self.capacity()) if padded else (self.N,)
        count = int(np.prod(shape))
        rows = self.rng.permutation(max(count, self.N))[: self.N]
        return shape, self.dropped(np.where(rows < count, rows, -1))

    def logits(self):
        """On a grid, so that two of them are equal or clearly apart."""
        return Array.of(self.F, self.rng.integers(-64, 64, (self.T, self.E)) / 16)

    def finished(self):
        return self.maybe(Array.of("bool", self.rng.random(self.T) < 0.2))

    def Cast(self):
        source, target = self.pick(*DTYPES), self.pick(*DTYPES)
        values = self.rng.integers(0, 400, (self.T, self.H)) / 4
        return Array.of(source, values), acl_type(target), self.out(self.T, self.H, dtype=target)

    def MoeTokenPermute(self):
        kept = self.pick(self.N, self.between(1, self.N))
        inputs = self.floats(self.T, self.H), self.experts(self.pick("int32", "int64"))
        return *inputs, kept, False, self.out(kept, self.H), self.ints_out(self.N)

    def MoeTokenPermuteGrad(self):
        grad = self.floats(self.window()[1], self.H)
        return grad, self.rows(), self.K, False, self.out(self.T, self.H)

    def MoeTokenUnpermute(self):
        permuted, probs = self.floats(self.window()[1], self.H), self.weights(self.K)
        out = self.out(self.T if probs else self.N, self.H)
        return permuted, self.rows(), probs, False, None, out

    def MoeTokenUnpermuteGrad(self):
        rows, probs = self.window()[1], self.weights(self.K)
        inputs = self.floats(rows, self.H), self.floats(self.T if probs else self.N, self.H)
        outputs = self.out(rows, self.H), self.like(probs, self.T, self.K, exact=False)
        return *inputs, self.rows(), probs, False, None, *outputs

    def MoeTokenPermuteWithEp(self):
        (window, rows), probs = self.window(), self.maybe(self.floats(self.T, self.K))
        outputs = self.out(rows, self.H), self.ints_out(self.N), self.like(probs, rows)
        return self.floats(self.T, self.H), self.experts(), probs, window, 0, False, *outputs

    def MoeTokenPermuteWithEpGrad(self):
        window, rows = self.window()
        probs = self.maybe(self.floats(rows))
        outputs = self.out(self.T, self.H), self.like(probs, self.T, self.K)
        return self.floats(rows, self.H), self.rows(), probs, self.K, window, False, *outputs

    def MoeTokenUnpermuteWithEp(self):
        (window, rows), probs = self.window(), self.weights(self.K)
        out = self.out(self.T if probs or window else self.N, self.H)
        return self.floats(rows, self.H), self.rows(), probs, self.K, window, False, None, out

    def MoeTokenUnpermuteWithEpGrad(self):
        (window, rows), probs = self.window(), self.weights(self.K)
        inputs = self.floats(self.T, self.H), self.rows(), self.floats(rows, self.H), probs
        outputs = self.out(rows, self.H), self.like(probs, self.T, self.K, exact=False)
        return *inputs, False, None, window, self.K, *outputs

    def MoeTokenPermuteWithRoutingMap(self):
        (routing, padded, rows), probs = self.routing(), self.weights(self.E)
        outputs = self.out(rows, self.H), self.like(probs, rows), self.ints_out(rows)
        return self.floats(self.T, self.H), routing, probs, rows, padded, *outputs

    def MoeTokenPermuteWithRoutingMapGrad(self):
        routing, padded, rows = self.routing()
        probs = self.maybe(self.floats(rows))
        inputs = self.floats(rows, self.H), probs, self.routed(padded, rows), routing
        outputs = self.out(self.T, self.H), self.like(probs, self.T, self.E)
        return *inputs, self.E, self.T, padded, *outputs

    def MoeTokenUnpermuteWithRoutingMap(self):
        (routing, padded, rows), probs = self.routing(), self.weights(self.E)
        inputs = self.floats(rows, self.H), self.routed(padded, rows), routing, probs
        outputs = self.out(self.T, self.H), self.ints_out(rows), self.ints_out(rows)
        return *inputs, padded, [self.T, self.H], *outputs, self.like(probs, rows)

    def MoeTokenUnpermuteWithRoutingMapGrad(self):
        (routing, padded, rows), probs = self.routing(), self.weights(self.E)
        if padded:
            tokens = self.padded_tokens(rows)
            order = np.argsort(tokens, kind="stable")
            indices = self.dropped(order), self.dropped(tokens[order])
        else:
            indices = self.rows(), self.rows()
        inputs = self.floats(self.T, self.H), *indices, routing, self.floats(rows, self.H), probs
        outputs = self.out(rows, self.H), self.like(probs, self.T, self.E, exact=False)
        return *inputs, padded, None, *outputs

    def MoeGatingTopKSoftmax(self):
        shape = self.T, self.K
        outputs = self.out(*shape, exact=False), self.ints_out(*shape), self.ints_out(*shape)
        return self.logits(), self.finished(), self.K, *outputs

    def MoeGatingTopKSoftmaxV2(self):
        softmax = self.out(self.T, self.E, dtype="float32", exact=False)
        outputs = self.out(self.T, self.K, exact=False), self.ints_out(self.T, self.K), softmax
        flags = self.pick(0, 1), self.pick(False, True)
        return self.logits(), self.finished(), self.K, *flags, *outputs

    def MoeGatingTopK(self):
        groups = self.pick(1, min(8, self.E // 2))
        kept = self.between(-(-self.K * groups // self.E), groups)
        modes = self.pick(0, 1), self.pick(0, 1), self.pick(0, 1, 2), self.pick(False, True)
        outputs = (
            self.out(self.T, self.K, exact=False),
            self.ints_out(self.T, self.K, exact=False),
            self.out(self.T, self.E, dtype="float32", exact=False),
        )
        inputs = self.logits(), self.maybe(self.floats(self.E))
        return *inputs, self.K, kept, groups, *modes, 2.5, 1e-20, *outputs

    def MoeInitRouting(self):
        slots = Array.of("int32", np.arange(self.N).reshape(self.K, self.T).T)
        active = self.between(1, self.T)
        outputs = self.out(active * self.K, self.H), self.ints_out(self.N), self.ints_out(self.N)
        return self.floats(self.T, self.H), slots, self.experts(), active, *outputs

    def MoeInitRoutingV2(self):
        padded, active, capacity = self.pick(0, 1), self.between(1, self.N), self.capacity()
        rows = (self.E, capacity) if padded else (active,)
        attributes = active, capacity, self.E, padded, self.pick(0, 1, 2), self.pick(False, True)
        counts = self.ints_out(self.E), self.ints_out(self.E)
        outputs = self.out(*rows, self.H), self.ints_out(self.N), *counts
        return self.floats(self.T, self.H), self.dropped(self.chosen()), *attributes, *outputs

    def MoeInitRoutingV2Grad(self):
        padded = self.pick(0, 1)
        shape, rows = self.expanded(padded)
        return self.floats(*shape, self.H), rows, self.K, padded, 0, self.out(self.T, self.H)

    def MoeInitRoutingV3(self):
        padded, active, capacity = self.pick(0, 0, 1), self.between(1, self.N), self.capacity()
        first = 0 if padded else self.between(0, self.E - 1)
        last = self.E if padded else self.between(first + 1, self.E)
        quant, count_type = self.pick(-1, 0, 1), self.pick(1) if padded else self.pick(0, 1, 2)
        scale_shape = {-1: (self.T,), 0: (1,), 1: (self.pick(1, last - first), self.H)}[quant]
        scale = self.floats(*scale_shape, dtype="float32")
        scales = (scale, scale) if quant == 0 else (self.maybe(scale), None)
        rows = (self.E, capacity) if padded else (active,)
        modes = padded, count_type, True, quant, [first, last], 0 if padded else self.pick(0, 1)
        outputs = (
            self.out(*rows, self.H, dtype="int8" if quant >= 0 else None),
            self.ints_out(self.N),
            Output("int64", (self.E, 2) if count_type == 2 else (last - first,)),
            self.out(int(np.prod(rows)), dtype="float32"),
        )
        inputs = self.floats(self.T, self.H), self.dropped(self.chosen()), *scales
        return *inputs, -1 if padded else active, capacity, self.E, *modes, *outputs

    def MoeFinalizeRouting(self):
        skips = self.floats(self.T, self.H), self.maybe(self.floats(self.T, self.H))
        terms = self.floats(self.E, self.H), self.floats(self.T, self.K)
        indices = self.rows(), self.dropped(self.chosen())
        return self.floats(self.N, self.H), *skips, *terms, *indices, self.out(self.T, self.H)

    def MoeFinalizeRoutingV2(self):
        mode = self.pick(0, 1, 2, 3)
        shape, rows = self.expanded(mode % 2)
        x1 = self.maybe(self.floats(self.T, self.H))
        x2 = x1 and self.maybe(self.floats(self.T, self.H))
        scales = self.floats(self.T, self.K, dtype=self.pick(*FLOATS))
        terms = self.maybe(self.floats(self.E, self.H)), scales, self.dropped(self.chosen())
        return self.floats(*shape, self.H), rows, x1, x2, *terms, mode, self.out(self.T, self.H)

    def MoeFinalizeRoutingV2Grad(self):
        padded = self.pick(0, 1)
        shape, rows = self.expanded(padded)
        inputs = self.floats(self.T, self.H), rows, self.floats(*shape, self.H)
        bias = self.maybe(self.floats(self.E, self.H))
        terms = self.floats(self.T, self.K), self.dropped(self.chosen()), bias
        outputs = self.out(*shape, self.H), self.out(self.T, self.K, exact=False)
        return *inputs, *terms, padded, 0, self.E, shape[-1] if padded else 0, *outputs

    def MoeComputeExpertTokens(self):
        ascending = np.sort(self.chosen(), axis=None)
        return Array.of("int32", ascending), self.E, self.ints_out(self.E)

    def MoeReRouting(self):
        ranks, kind = self.pick(1, 3, 16), self.pick("int32", "int64")
        counts = self.rng.multinomial(self.T, np.full(ranks * self.E, 1 / (ranks * self.E)))
        tokens = self.floats(self.T, self.H, dtype=self.pick("float16", "bfloat16", "int8"))
        scales = self.maybe(self.floats(self.T, dtype="float32"))
        moved = self.like(tokens, self.T, self.H), self.like(scales, self.T)
        outputs = *moved, self.ints_out(self.T), self.out(self.E, dtype=kind)
        return tokens, Array.of(kind, counts.reshape(ranks, self.E)), scales, 1, 0, *outputs

    def normalized(self):
        """Return x and gamma, and the outputs y and rstd."""
        gamma = self.floats(self.H, dtype=self.pick(self.F, "float32"))
        rstd = self.out(self.T, 1, dtype="float32", exact=False)
        return self.floats(self.T, self.H), gamma, self.out(self.T, self.H, exact=False), rstd

    def RmsNorm(self):
        x, gamma, y, rstd = self.normalized()
        return x, gamma, 1e-6, y, rstd

    def AddRmsNorm(self):
        x, gamma, y, rstd = self.normalized()
        return x, self.floats(self.T, self.H), gamma, 1e-6, y, rstd, self.out(self.T, self.H)

    def RmsNormGrad(self):
        x, gamma, dx, _ = self.normalized()
        rstd = self.floats(self.T, 1, dtype="float32")
        dgamma = self.out(self.H, dtype="float32", exact=False)
        return self.floats(self.T, self.H), x, rstd, gamma, dx, dgamma

    def halves(self):
        """Return x, and the axis to split so that a half is [T, H]."""
        dim = self.pick(0, -1)
        return self.floats(*[(2 * self.T, self.H), (self.T, 2 * self.H)][dim]), dim

    def SwiGlu(self):
        return *self.halves(), self.out(self.T, self.H, exact=False)

    def SwiGluGrad(self):
        x, dim = self.halves()
        return self.floats(self.T, self.H), x, dim, self.out(*x.bits.shape, exact=False)

    def rotated(self):
        """Return the shapes of x and of its angles."""
        shape = 2, min(self.T, 100), self.K, self.pick(2, 22, 64, 128)
        angles = [self.pick(1, size) for size in shape[:3]]
        if angles[2] > 1 and shape[0] * shape[1] > 8 * shape[2]:
            angles[1] = shape[1]  # Or it would be a short sequence in BNSD, which is refused.
        return shape, (*angles, shape[3])

    def RotaryPositionEmbedding(self):
        shape, angles = self.rotated()
        inputs = self.floats(*shape), self.floats(*angles), self.floats(*angles)
        return *inputs, self.pick(0, 1), self.out(*shape)

    def RotaryPositionEmbeddingGrad(self):
        shape, angles = self.rotated()
        inputs = self.floats(*shape), self.floats(*angles), self.floats(*angles)
        x = self.maybe(self.floats(*shape))
        outputs = self.out(*shape), self.like(x, *angles), self.like(x, *angles)
        return *inputs, x, self.pick(0, 1), *outputs

    def DynamicQuant(self):
        dtype = self.pick("float16", "bfloat16")
        smooth = self.maybe(self.floats(self.H, dtype=dtype))
        outputs = self.out(self.T, self.H, dtype="int8"), self.out(self.T, dtype="float32")
        return self.floats(self.T, self.H, dtype=dtype), smooth, *outputs
