"""The examples of the manual's page run, one after the other."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_examples_run():
    text, names = PAGE.read_text(), {}
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert len(examples) > 5
    for example in examples:
        # With the blank lines, a traceback has the page's own line numbers.
        code = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(code, PAGE, "exec"), names)
