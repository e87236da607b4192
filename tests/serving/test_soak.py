"""The soak script, briefly. Memory settles only over a full run, so that is left to it."""

import re
import subprocess
import sys
from pathlib import Path

from tests.serving.live import PATIENCE


def test_every_answer_of_a_short_soak_is_right():
    command = [sys.executable, Path(__file__).parents[2] / "scripts" / "soak.py", "--requests", "1000"]

    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)

    summary = r"1,000 requests in \d+ s, \d{3} with photos, \d\d+ malformed, 0 answered wrongly\n"
    assert re.match(summary, result.stdout), result
