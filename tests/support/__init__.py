"""What the tests share. No test file imports another."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT, DATA = TESTS.parent, TESTS / "data"
