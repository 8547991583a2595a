"""The maths of LHTS and of its intervals, on plain tensors and arrays."""
