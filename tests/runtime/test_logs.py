import subprocess
import sys


def test_users_text_cannot_forge_a_line_or_drive_the_terminal():
    script = (
        "import logging; from baton.runtime.logs import configure_logging;"
        "configure_logging('test', 'info');"
        r"logging.getLogger('baton').info('got %s', 'é\nERROR \x1b[2J')"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert result.stderr[9:] == "INFO    test: got é\\nERROR \\x1b[2J\n"
