"""Follows a page of the manual as its reader would: in one folder, one shell and one Python."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"

# Runs each line of its input, a string in JSON, and answers with what that printed.
PYTHON = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(line), names)
    print(json.dumps(printed.getvalue()), flush=True)
"""

# A release build takes minutes. Without --full, the tests' own build stands in for exactly these commands.
BUILDS = {
    "cargo run --release --": "keopsc",
    "cargo install --locked --path .": "true",
    "python3 -m venv .venv && source .venv/bin/activate": "true",
    'pip install "./python[sklearn]"': "true",
    "pip install pillow torch": "true",
}


@dataclass
class Block:
    line: int
    language: str
    code: str
    output: str | None = None


def blocks_of(text):
    """A block of the language `output` is what the one before it prints."""
    blocks = []
    for found in re.finditer(r"^```(\S*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        if found[1] == "output":
            assert blocks[-1].output is None
            blocks[-1].output = found[2]
        else:
            blocks.append(Block(text.count("\n", 0, found.start()) + 1, *found.groups()))
    return blocks


def agrees(printed, shown):
    """`…` stands for any text, and white space does not count."""
    printed, shown = (re.findall(rf"{NUMBER}|\S", text) for text in (printed, shown))
    # How much of what was printed the tokens so far can account for.
    ends = {0}
    for token in shown:
        if token == "…":
            ends = set(range(min(ends), len(printed) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(printed) and is_alike(printed[end], token)}
        if not ends:
            return False
    return len(printed) in ends


def is_alike(printed, shown):
    """Other CPUs round differently, so the last digit of a fraction may be off by one."""
    if not (re.fullmatch(NUMBER, printed) and re.fullmatch(NUMBER, shown)):
        return printed == shown
    fraction, exponent = re.fullmatch(r"[^.e]*\.?(\d*)e?(.*)", shown).groups()
    unit = 10.0 ** (int(exponent or 0) - len(fraction)) if fraction else 0
    return math.isclose(float(printed), float(shown), rel_tol=1e-9, abs_tol=1.5 * unit)


class Reader:
    """Has a checkout in `folder`. If it `builds`, it starts with nothing else; otherwise keopsc is installed."""

    def __init__(self, folder, builds):
        self.folder, self.builds, self.interpreter = folder / "keopsc", builds, None
        self.environment = dict(os.environ)
        self.folder.mkdir()
        if builds:
            subprocess.run(["git", "clone", "--quiet", ROOT, self.folder], check=True)
            del self.environment["PYTHONPATH"]
            self.environment |= {"CARGO_INSTALL_ROOT": str(folder), "CARGO_TARGET_DIR": str(ROOT / "target/manual")}
            programs = [folder / "bin"]
        else:
            for own in ROOT.iterdir():
                if own.name not in ("scripts", "target") and not own.name.startswith("."):
                    (self.folder / own.name).symlink_to(own)
            programs = [Path(os.environ["KEOPSC_COMMAND"]).parent, Path(sys.executable).parent]
        self.environment["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])

    def sh(self, code):
        # That is the command that is running this.
        code = re.sub(r"(?m)^scripts/test$", "", code)
        for build, stand_in in BUILDS.items() if not self.builds else ():
            code = re.sub(rf"(?m)^{re.escape(build)}(?!\S)", stand_in, code)
        assert self.builds or not re.search(r"(?m)^(cargo|pip) ", code), "add this command to BUILDS"
        saved = self.folder.parent / "environment"
        printed = self.run(["bash", "-euo", "pipefail", "-c", f'{code}\nenv -0 >"$0"', saved], self.folder)
        self.environment = dict(item.split("=", 1) for item in saved.read_text().split("\0") if item)
        return printed

    def python(self, code):
        self.interpreter = self.interpreter or subprocess.Popen(
            ["python", "-W", "error::UserWarning", "-c", PYTHON],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env=self.environment,
        )
        print(json.dumps(code), file=self.interpreter.stdin, flush=True)
        answer = self.interpreter.stdout.readline()
        assert answer, "it raised the error that is on stderr"
        return json.loads(answer)

    def toml(self, code):
        """Resolves the dependencies of a new crate beside the checkout."""
        crate = self.folder.parent / "user"
        (crate / "src").mkdir(parents=True, exist_ok=True)
        (crate / "src/lib.rs").touch()
        (crate / "Cargo.toml").write_text(f'[package]\nname = "user"\nedition = "2024"\n{code}')
        (crate / "Cargo.lock").write_bytes((ROOT / "Cargo.lock").read_bytes())
        return self.run(["cargo", "tree", "--offline", "--depth=1"], crate)

    def run(self, command, folder):
        done = subprocess.run(command, cwd=folder, env=self.environment, stdout=subprocess.PIPE, text=True, check=True)
        return done.stdout

    def close(self):
        if self.interpreter:
            self.interpreter.communicate()
