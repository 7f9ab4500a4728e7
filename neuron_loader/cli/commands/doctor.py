"""`neuron-prep doctor`"""

from typing import TYPE_CHECKING

import click

from neuron_loader.cli.output import Output, reporting

if TYPE_CHECKING:
    from neuron_loader.api.doctor import Diagnosis


@click.command("doctor")
@click.option("--log", metavar="FILE", help="Diagnose this log instead of the host; - reads standard input.")
@reporting
def command(output: Output, log: str | None) -> int:
    """Find what is wrong with this host, or in a log.

    Each finding comes with its evidence and a command that fixes it. Nothing is changed. Exits 1 on a problem.
    """
    from neuron_loader.api.doctor import examine_host, examine_log

    diagnosis = examine_host() if log is None else examine_log(log)
    output.result(diagnosis.to_json(), lambda: _show(diagnosis))
    return 0 if diagnosis.ok else 1


def _show(diagnosis: "Diagnosis") -> None:
    width = max(map(len, diagnosis.facts), default=0)
    paragraphs = ["\n".join(f"{subject:{width}}  {seen}" for subject, seen in diagnosis.facts.items())]
    for finding in diagnosis.findings:
        label = click.style(finding.severity, fg="red" if finding.severity == "problem" else "yellow", bold=True)
        where = f"line {finding.line}: " if finding.line else ""
        paragraphs.append(
            f"{label} {finding.id}\n"
            f"{click.wrap_text(finding.cause, 100, '  ', '  ')}\n"
            f"  evidence: {where}{finding.evidence}\n"
            f"  fix: {click.style(finding.fix, bold=True)}"
        )
    if diagnosis.ok:
        paragraphs.append("No known problem found.")
    click.echo("\n\n".join(filter(None, paragraphs)))
