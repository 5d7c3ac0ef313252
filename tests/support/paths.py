"""Where the tests find their files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
FIXTURES = TESTS / "fixtures"
ROOT = TESTS.parent
