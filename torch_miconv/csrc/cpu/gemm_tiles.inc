// The register tiles: VARIANT(vector registers, vectors of columns, most rows).
// A tile takes rows * vectors registers for its sums, `vectors` for B and one for A.
// clang-format off
VARIANT(32, 4, 6)
VARIANT(32, 3, 8)
VARIANT(32, 2, 8)
VARIANT(32, 1, 8)
VARIANT(16, 3, 4)
VARIANT(16, 2, 6)
VARIANT(16, 1, 8)
