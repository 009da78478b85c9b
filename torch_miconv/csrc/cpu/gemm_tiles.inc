// The register tiles: VARIANT(vector registers, lanes or 0 for any, vectors of columns, most rows).
// A tile takes rows * vectors registers for its sums, `vectors` for B and one for A. NEON multiplies by a lane
// of a register, and so has one for each row of A; with up to four pipes it needs 16 sums in flight.
// clang-format off
VARIANT(32, 16, 4, 6)
VARIANT(32, 16, 3, 8)
VARIANT(32, 16, 2, 8)
VARIANT(32, 16, 1, 8)
VARIANT(32, 4, 4, 5)
VARIANT(32, 4, 3, 7)
VARIANT(32, 4, 2, 9)
VARIANT(32, 4, 1, 12)
VARIANT(16, 0, 3, 4)
VARIANT(16, 0, 2, 6)
VARIANT(16, 0, 1, 8)
