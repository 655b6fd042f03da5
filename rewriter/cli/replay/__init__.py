"""`detrain-rewrite replay`: go back to any step of any run."""

import argparse
import dataclasses
import re
from pathlib import Path

from rewriter.cli.console import show, tell
from rewriter.cli.options import add_rewrite_options, add_target, positive, target_of
from rewriter.cli.replay.choosing import chosen
from rewriter.cli.replay.display import Display
from rewriter.cli.runs import is_finished
from rewriter.diagnose.replay import past
from rewriter.diagnose.replay.jobs import Outcome, run_jobs
from rewriter.diagnose.replay.plot import Plot
from rewriter.diagnose.replay.shelter import Shelter, Subject, shelter_for
from rewriter.diagnose.replay.stretches import Stretch, divide
from rewriter.diagnose.replay.task import Task
from rewriter.errors import DetrainError
from rewriter.store import Damaged, location
from rewriter.workspace.settings import load_settings

EXAMPLES = """\
examples:
  detrain-rewrite replay --steps 41200:41240 --print loss --print 'x.abs().max()' train.py --lr 0.1
  detrain-rewrite replay --until 'not loss.isfinite()' --pdb train.py
  detrain-rewrite replay --steps 500:600 train.py        with a new log line in the script
  detrain-rewrite replay --print loss -- torchrun --nproc-per-node 2 train.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run", metavar="RUN", help="its name, folder or URL (default: the newest with this command)")
    add("--steps", type=_steps, default=(None, None), metavar="A:B", help="from 1, both included (default: all)")
    add("--print", action="append", default=[], type=_expression, metavar="EXPR", help="after each step (repeatable)")
    add("--until", type=_expression, metavar="EXPR", help="stop at the first step where it holds")
    add("--pdb", action="store_true", help="debug the first step, or the one that --until finds")
    add("--json", action="store_true", help="print JSON lines")
    add("--plot", type=Path, metavar="FILE", help="also draw the values, as .png, .svg or .pdf")
    add("--jobs", type=positive(int), default=1, metavar="N", help="replay from up to N checkpoints at once")
    add("--allow-requests", action="store_true", help="let the script send HTTP requests that may write")
    add("--in-place", action="store_true", help="use no private view: let it write, and put the files back")
    add_rewrite_options(parser, with_seed=False)
    add_target(parser, launchers=True)
    parser.epilog = EXAMPLES


def _steps(text: str) -> tuple[int | None, int | None]:
    if not (match := re.fullmatch(r"([0-9]*)(:?)([0-9]*)", re.sub(r"[,_ ]", "", text))) or not match[0]:
        raise argparse.ArgumentTypeError(f"{text!r} is none of A:B, A:, :B and A")
    first, last = (int(each) if each else None for each in (match[1], match[3] if match[2] else match[1]))
    if 0 in (first, last) or (first and last and first > last):
        raise argparse.ArgumentTypeError(f"{text!r} holds no steps: they count from 1, and the first comes first")
    return first, last


def _expression(text: str) -> str:
    try:
        compile(text.strip(), "<expression>", "eval", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python expression ({error.args[0]})") from None
    return text


def main(args: argparse.Namespace) -> int:
    if (args.json or args.plot) and not args.print:
        raise DetrainError(f"{'--json' if args.json else '--plot'} has no values to show", "name some with --print")
    display = Display(args.print, args.json, args.plot and Plot(args.plot, args.print))
    with chosen(args, target_of(args)) as subject:
        replay = _Replay(args, subject, display)
        with shelter_for(subject, tell, in_place=args.in_place) as shelter:
            try:
                replay.run(shelter)
            finally:
                display.end_line()
    display.finish()
    return 0


class _Replay:
    def __init__(self, args: argparse.Namespace, subject: Subject, display: Display) -> None:
        """Settles which steps are meant."""
        self._args, self._subject, self._run, self._display = args, subject, subject.run, display
        self._extent = done, most = past.extent(subject.run)
        first, last = args.steps
        self._first, self._last = first or 1, last
        if most is not None and max(self._first, last or 0) > most:
            how = "has" if is_finished(self._run) else "has so far reached" if self._run.is_live() else "reached"
            cause = f"the run never reached step {max(self._first, last or 0)}: it {how} {most} steps"
            raise DetrainError(cause, "choose --steps among those" if most else "there is nothing to replay")
        if last is None:  # A step that was cut short is replayed too.
            self._last = most or (done if self._first <= done else None)

    def run(self, shelter: Shelter) -> None:
        args, first, last = self._args, self._first, self._last
        task = Task(self._run.folder.name, prints=args.print, until=args.until, allows_requests=args.allow_requests)
        outcome = Outcome()
        if args.until or not args.pdb:
            task.shows_output = not (args.print or args.pdb)
            outcome = self._pass(shelter, task, first, last, self._jobs(shelter))
            self._tell_finding(outcome)
            if not (args.pdb and outcome.held_on is not None):
                return
            first = last = outcome.step
            task = dataclasses.replace(task, prints=[], until=None)
        elif args.steps[1] is None:
            last = first
        task = dataclasses.replace(task, pdb=True, position=outcome.position)
        if not (outcome := self._pass(shelter, task, first, last, 1)).debugged and outcome.position:
            tell(f"step {first} is found, and is now replayed again for the debugger")
            outcome = self._pass(shelter, dataclasses.replace(task, position=outcome.position), first, last, 1)
        if not outcome.debugged:
            raise DetrainError(f"step {first} has no line of its own to stop at", "put `breakpoint()` in the script")

    def _jobs(self, shelter: Shelter) -> int:
        if self._args.jobs > 1 and (self._run.record.get("ranks", 1) > 1 or not shelter.is_private):
            why = "their ranks would share a port" if shelter.is_private else "they would share the files"
            tell(f"note: one job is run instead of {self._args.jobs}, since {why}")
            return 1
        return int(self._args.jobs)

    def _pass(self, shelter: Shelter, task: Task, first: int, last: int | None, jobs: int) -> Outcome:
        stretches = self._stretches(shelter, first, last, jobs)
        self._announce(stretches, jobs)
        self._display.begin(None if last is None else sum(each.length or 0 for each in stretches), quietly=task.pdb)
        outcome = run_jobs(shelter, stretches, task, self._display)
        self._display.end_line()
        self._tell_check(outcome, is_final=outcome.debugged or not task.pdb)
        self._tell_end(outcome, first, last)
        return outcome

    def _stretches(self, shelter: Shelter, first: int, last: int | None, jobs: int) -> list[Stretch]:
        """A copy of the run has one checkpoint, so that must be sound. Otherwise each job finds one for itself."""
        starts = past.starts(self._run)
        for damaged in (each for each in self._run.checkpoints() if each.problem):
            self._display.say(f"warning: {location.shown(damaged.problem or '')}; it is passed over [damaged]")
        while True:
            stretches = divide(starts, first, last, jobs)
            try:
                for stretch in stretches if shelter.needs_copy else ():
                    if checkpoint := stretch.start.checkpoint:
                        checkpoint.load()
                return stretches
            except Damaged as error:
                self._display.say(f"warning: {location.shown(str(error))}; starting from an earlier state [damaged]")
                starts = [start for start in starts if start.checkpoint is not checkpoint]

    def _announce(self, stretches: list[Stretch], jobs: int) -> None:
        first, last, start = stretches[0].first, stretches[-1].last, stretches[0].start.step
        steps = f"step {first}" if first == last else f"steps {first} to {last or 'the end'}"
        origin = f"the checkpoint at step {start}" if start else "set-up"
        count = "" if last is None else f": {last - start} step{'s' * (last - start != 1)} to run"
        among = f", in {len(stretches)} jobs" * (len(stretches) > 1)
        tell(f"replaying {steps} of {self._run.folder.name} from {origin}{count}{among}")
        if len(stretches) < jobs:
            tell("note: more jobs need more checkpoints among these steps; DETRAIN_KEEP has a run keep them")
        if (source := self._run.record.get("resumed_from")) and start < (joined := past.first_resume(self._run)):
            tell(f"note: at step {joined} the run went on from {source}, whose settings may have been others")
        if self._extent.most is None and (last is None or last > self._extent.done):
            tell(f"note: the run is only known to have done {self._extent.done} steps")

    def _tell_check(self, outcome: Outcome, is_final: bool) -> None:
        if outcome.diverged and load_settings(self._subject.root).strict:
            raise DetrainError("the replay differs from the run, which is an error under DETRAIN_STRICT")
        if outcome.diverged or not is_final:
            return
        if count := len(outcome.matched):
            tell(
                f"the replay matched the run's digests at {count} step{'s' * (count > 1)}, up to {max(outcome.matched)}"
            )
        elif outcome.step:
            tell("note: the run noted no digests in these steps, so the replay could not be checked")

    def _tell_end(self, outcome: Outcome, first: int, last: int | None) -> None:
        """Say so if the script has ended before the last step."""
        if outcome.ended is None:
            return
        is_open = self._args.steps[1] is None and not is_finished(self._run)
        if outcome.failed_in is None:
            if outcome.step >= max(first, self._extent.done) and is_open:
                return
            if not outcome.step:
                raise DetrainError("the script ended before any step of the run", "give the run's own command")
            cause = f"the script ended after step {outcome.step}, and never reached step {max(first, last or 0)}"
            raise DetrainError(cause, "choose earlier --steps, or undo what has shortened it")
        for line in outcome.last_lines.splitlines()[-20:]:
            tell(f"  | {line}")
        cause = f"the script {outcome.ended} " + (f"in step {outcome.failed_in}" if outcome.failed_in else "in set-up")
        if not (is_open and outcome.failed_in >= max(first, self._extent.done)):
            raise DetrainError(cause, "mend that, or choose other --steps")
        tell(f"note: {cause}, which is where the run ended too")

    def _tell_finding(self, outcome: Outcome) -> None:
        if not self._args.until:
            return
        until = f"`{' '.join(self._args.until.split())}`"
        if outcome.held_on is None:
            text = f"{until} holds at none of the steps {self._first} to {outcome.step}"
        else:
            text = f"{until} holds at step {outcome.step}" + f" on rank {outcome.held_on}" * bool(outcome.held_on)
        (tell if self._args.print else show)(text)
