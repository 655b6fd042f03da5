"""Run a page of the manual as its reader would, and check that it prints what the page shows.

A block that opens with ```` ```python title="train.py" ```` (in any language) is written to that file. In a `console`
block, a line that starts with `$ ` is a command, and the lines below it are all that it prints. The commands of a page
share one shell, so `cd` and `export` last. Each must exit 0, unless the next one is `echo $?`. No other block is run.

In the expected output, `...` stands for the rest of a line or a part of it, and on a line of its own for any number of
lines. `<name>` stands for one word, which must be the same wherever the page shows that name.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass, field

from harness import environment
from markdown_it import MarkdownIt

_END = "-- the command ended with status"


@dataclass
class Command:
    text: str
    expected: list[str] = field(default_factory=list)


def follow(page, folder, **variables):
    """Do in `folder` what `page` says, with `variables` set. Return the word that each `<name>` stood for."""
    script, commands = _read(page)
    assert commands, f"{page.name} has no commands"
    results = re.findall(rf"(.*?){_END} (\d+)\n", _run(script, folder, variables), re.DOTALL)
    words = {}
    for index, (command, (output, status)) in enumerate(zip(commands, results, strict=False)):
        shown = f"{page.name}: `{command.text}` exited {status} and printed:\n{output}"
        may_fail = [each.text for each in commands[index + 1 : index + 2]] == ["echo $?"]
        assert status == "0" or may_fail, shown
        lines = "".join(f"{line.rstrip()}\n" for line in output.splitlines())
        match = re.fullmatch(_pattern(command.expected, words), lines)
        assert match, "\n".join([f"{shown}The page shows, with {words}:", *command.expected])
        words |= match.groupdict()
    assert len(results) == len(commands), f"{page.name}: the shell ended at `{commands[len(results)].text}`"
    return words


def _read(page):
    script, commands = [], []
    for block in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if title := re.search(r'title="([^"]+)"', block.info):
            script.append(f"printf %s {shlex.quote(block.content)} > {shlex.quote(title[1])}")
        elif block.info == "console":
            assert block.content.startswith("$ "), f"{page.name}: a console block must start with a command"
            for line in block.content.splitlines():
                if line.startswith("$ "):
                    commands.append(Command(line[2:]))
                    script += [line[2:], f'_status=$?; echo "{_END} $_status"; (exit $_status)']
                else:
                    commands[-1].expected.append(line)
    return "\n".join(script), commands


def _run(script, folder, variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = environment(**{"PATH": path, "PYTHONUNBUFFERED": 1, "FORCE_COLOR": None, **variables})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["bash", "-c", script]
    with subprocess.Popen(command, cwd=folder, env=env, text=True, start_new_session=True, **streams) as shell:
        try:
            return shell.communicate(timeout=600)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):  # Whatever the page left running.
                os.killpg(shell.pid, signal.SIGKILL)


def _pattern(expected, words):
    named = set()

    def translate(part):
        if part == "...":
            return ".*"
        if not re.fullmatch(r"<[a-z_]+>", part):
            return re.escape(part)
        name = part[1:-1]
        if name in words:
            return re.escape(words[name])
        is_first = name not in named
        named.add(name)
        return rf"(?P<{name}>\S+)" if is_first else f"(?P={name})"

    return "".join(
        r"(?:.*\n)*" if line == "..." else "".join(map(translate, re.split(r"(\.\.\.|<[a-z_]+>)", line))) + r"\n"
        for line in expected
    )
