"""`kforge doctor`."""

import json

import typer

from kforge.cli.app import BaseUrl, Json, Model, reporting
from kforge_toolchain.errors import MachineError


def doctor(model: Model = None, base_url: BaseUrl = None, as_json: Json = False) -> None:
    """Test this installation, and say how to add what is missing."""
    with reporting(as_json) as terminal:
        from kforge.workflows.doctor import doctor

        terminal.busy("trying")
        probes = [terminal.show_probe(probe) for probe in doctor(model, base_url)]
        terminal.document(json.dumps({"probes": [probe.model_dump() for probe in probes]}, indent=2))
        raise typer.Exit(MachineError.exit_status if any(probe.state == "failed" for probe in probes) else 0)
