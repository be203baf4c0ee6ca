"""The commands `init`, `import`, `run`, `eval`, `score`, `export` and `bench`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli import results
from trimtab.cli.common import AsJson, OutFolder, Overrides, Result, StudyName, StudyUrl, answer, refuse_if_light


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    example: Annotated[str, typer.Option(metavar="NAME", help="Which shipped example to write.")] = "quickstart",
    as_json: AsJson = False,
) -> None:
    """Write a job that runs as DIR/job.toml."""
    from trimtab.config.shipped import write_example

    def write() -> Result:
        write_example(example, folder)
        return {"job": str(folder / "job.toml")}

    answer(write, "Wrote the job. Start it with: trimtab run {job}".format_map, as_json)


def import_job(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="verl's resolved config or its log, or a TRL YAML.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write job.toml.")],
    gpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="TRL's training processes. Default: 8.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="SETTING", help="Leave out a setting that would be refused.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a job from the settings of a verl or TRL job."""
    from trimtab.importing import command

    answer(lambda: command.import_job(file, out, gpus, without or []), command.describe, as_json)


def run(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml")],
    policy: Annotated[
        str | None,
        typer.Option(metavar="P", help="A policy file or a shipped name. Default: default, or a resumed run's own."),
    ] = None,
    out: OutFolder = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run in --out, or this job's latest run, from its checkpoint.")
    ] = False,
    false_alarm: Annotated[
        bool, typer.Option("--false-alarm", help="With --resume, go on from the last collapse, as the model is sound.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Fork this run: start from one of its checkpoints.")
    ] = None,
    from_step: Annotated[int | None, typer.Option(metavar="N", help="Its step. Default: the latest good one.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the job and show a prompt, with no weights.")
    ] = False,
    study: StudyUrl = None,
    study_name: StudyName = "trimtab",
    as_json: AsJson = False,
) -> None:
    """Train a model, while the controller tunes the run."""
    refuse_if_light("run", as_json)
    from trimtab.live import launch

    def train() -> Result:
        run = launch.Launch(job, overrides or [], out, resume, false_alarm, source, from_step)
        if study and run.resuming:
            run.terminal.say("A resume or a fork keeps its policy and isn't a trial, as its timing would mislead.")
        if not study or run.resuming:
            return run.train(run.policy(policy))
        from trimtab.live.checkpoints.fingerprints import read_fingerprints
        from trimtab.tuning.production import run_as_trial

        base = run.policy(policy) if policy else None
        return run_as_trial(study, study_name, run.job, base, run.train, run.terminal.say, read_fingerprints(run.job))

    if dry_run and source:
        raise typer.BadParameter("it checks only the job, so leave out --from", param_hint="--dry-run")
    if dry_run:
        answer(lambda: launch.dry_run(job, policy, overrides or []), results.dry_run, as_json)
    else:
        answer(train, results.summary, as_json)


def evaluate(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml")],
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A model or an adapter. Default: the job's.")
    ] = None,
    out: OutFolder = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on the job's held-out sets, and train nothing."""
    refuse_if_light("eval", as_json)
    from trimtab.live import eval_command

    answer(lambda: eval_command.evaluate(job, overrides or [], model, out), results.evaluation, as_json)


def score(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml")],
    responses: Annotated[Path, typer.Argument(metavar="RESPONSES.jsonl")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score given responses with the job's reward. Each line has a `row` of the data, from 0, and a `response`."""
    refuse_if_light("score", as_json)
    from trimtab.config.job import load_job
    from trimtab.preflight.preview import score_responses

    answer(lambda: score_responses(load_job(job, overrides or []), responses, print), results.scores, as_json)


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the model.")],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the latest good step.")] = None,
    bfloat16: Annotated[
        bool, typer.Option("--bfloat16", help="Halve the size. Rounding can undo some of what was learnt.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write the model of a kept step as a folder that transformers loads. A LoRA adapter is merged in."""
    refuse_if_light("export", as_json)
    from trimtab.live import export as exporting

    describe = "Wrote the model of step {step} to {model}".format_map
    answer(lambda: exporting.export(run, out, step, print, bfloat16), describe, as_json)


def bench(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml")],
    out: Annotated[Path, typer.Option(metavar="PROFILE.toml", help="Where to write the profile.")],
    run_folder: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new one under runs/.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check every GPU path on a short run of a job, and write a profile for `plan`."""
    refuse_if_light("bench", as_json)
    from trimtab.live import bench as benching

    answer(lambda: benching.bench(job, overrides or [], out, run_folder), results.bench, as_json)
