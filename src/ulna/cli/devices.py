"""`ulna devices`."""

import click

from ulna.cli import console, options


@click.command("devices")
@options.json_option
def list_devices(as_json: bool) -> None:
    """List the processor's features, the threads and the backends."""
    from ulna.tools.inspection.devices import detect_devices

    with console.show_progress("Detecting devices"):
        report = detect_devices()
    console.print_result(report, as_json=as_json)
