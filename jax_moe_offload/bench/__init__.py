"""Benchmarks: the machine's limits, a stack of expert blocks, and whole models beside their peers."""
