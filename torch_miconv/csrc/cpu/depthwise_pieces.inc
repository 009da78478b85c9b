// The pieces that a filter's rows are cut into, longest first: VARIANT(adjacent taps, pixels between cells).
// A step of 0 stands for any.
// clang-format off
VARIANT(7, 1)
VARIANT(5, 1)
VARIANT(4, 1)
VARIANT(3, 1)
VARIANT(2, 1)
VARIANT(1, 1)
VARIANT(5, 2)
VARIANT(3, 2)
VARIANT(2, 2)
VARIANT(1, 0)
