import json
import subprocess
import sys

import pytest

from leantensor.backends import shell

WORDS = ["plain", "two words", "", "O'Brien", "a&b|c>d", "x,y;(z)", "C:\\My Models\\", "模型"]
QUOTES = ['say "a&b"', '\\"', 'a\\\\"b', '""']


def test_a_printed_line_reaches_the_program_through_the_real_shell():
    program = "import json, sys; print(json.dumps(sys.argv[1:]))"
    line = shell.command_line([sys.executable, "-c", program, *WORDS, *QUOTES])
    assert json.loads(subprocess.check_output(line, shell=True)) == WORDS + QUOTES


@pytest.mark.parametrize("system", ["linux", "win32"])
def test_a_printed_line_is_read_back(system, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    assert shell.words_of(shell.command_line(WORDS + QUOTES)) == WORDS + QUOTES
    with pytest.raises(ValueError, match="closing"):
        shell.words_of('run "left open')


def test_lines_that_python_writes_for_windows_are_read(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell.words_of(subprocess.list2cmdline(WORDS + QUOTES)) == WORDS + QUOTES
