"""The maths of LHTS, on plain tensors. Needs only torch."""
