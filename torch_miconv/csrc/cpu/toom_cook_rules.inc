// The pairs of rules: VARIANT(outer results, outer taps, inner results, inner taps, along one axis, stride).
// Along one axis, the inner rule takes pieces of the filter, and the outer one goes from piece to piece.
// clang-format off
VARIANT(4, 3, 4, 3, 0, 1)
VARIANT(2, 3, 2, 3, 0, 1)
VARIANT(5, 2, 5, 2, 0, 1)
VARIANT(4, 3, 4, 3, 0, 2)
VARIANT(4, 4, 4, 4, 0, 2)
VARIANT(1, 1, 7, 2, 1, 1)
VARIANT(1, 1, 6, 3, 1, 1)
VARIANT(1, 1, 4, 5, 1, 1)
VARIANT(3, 2, 4, 4, 1, 1)
VARIANT(4, 3, 4, 4, 1, 1)
